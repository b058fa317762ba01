"""What each host does to restore a replicated state from the bucket."""

import contextlib
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import schemagen
from schemagen import hosts
from schemagen.arrays import encodings, placement
from schemagen.checkpoint.readers.orbax import OrbaxReader
from tests.support import bucket
from tests.support.project import generate

ODD_FLOATS = np.array([0x80000000, 0x00000001, 0x7FA00001, 0xFFC12345], np.uint32).view(np.float32)
DTYPES = ("bool", "int4", "int8", "uint16", "float8_e4m3fn", "bfloat16", "float16", "complex64")


@functools.cache
def job():
    return generate('params: Params = Params(under="weights")')


def make_state(seed, leaves):
    """About a MiB for each of `leaves`, no two of one shape, and a small leaf of every kind."""
    rng = np.random.default_rng(seed)
    mesh = Mesh(np.reshape(jax.devices(), (jax.process_count(), -1)), ("replica", "model"))

    def put(array, *spec):
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    weights = {}
    for number in range(leaves):
        weights[f"large{number}"] = put(rng.standard_normal((512 + number, 512), np.float32))
    for name in DTYPES:
        weights[name] = put(rng.integers(0, 7, (3, 5)).astype(jnp.dtype(name)))
    weights["odd"] = put(np.roll(ODD_FLOATS, seed))
    weights["empty"] = put(np.zeros((0, 3), np.float32))
    weights["within hosts"] = put(rng.standard_normal((6, 8), np.float32), None, "model")
    weights["between hosts"] = put(rng.standard_normal((8, 6), np.float32), "replica")
    weights["keys"] = jax.random.wrap_key_data(put(rng.integers(0, 2**32, (3, 2), np.uint32)))
    weights["wide"] = rng.standard_normal(3)
    weights["tokens"] = 6_000_000_000 + seed
    return {"weights": weights}


def local_bits(value):
    bits = {}
    for region, shard in placement.local_shards(value).items():
        array = np.asarray(shard)
        bits[region] = (array.dtype, array.shape, array.tobytes())
    return bits


def differing(restored, saved):
    """The names of the leaves that are not the same, bit for bit."""
    names = []
    for name, value in saved["weights"].items():
        if local_bits(restored["weights"][name]) != local_bits(value):
            names.append(name)
    return names


@contextlib.contextmanager
def counting_compilations():
    compilations = []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield compilations
    jax.monitoring.unregister_event_duration_listener(note)


def save_and_restore(url, leaves):
    saved, target = make_state(1, leaves), make_state(2, leaves)
    job().save(url, saved, step=1)
    hosts.main.on_host_0(lambda: bucket.control("reset"))
    start = time.perf_counter()
    with counting_compilations() as compilations:
        restored = job().restore(url, target).state
    seconds = time.perf_counter() - start
    arrays = [encodings.plain(leaf) for leaf in jax.tree.leaves(saved)]
    return {
        "differing": differing(restored, saved),
        "state bytes": sum(getattr(array, "nbytes", 8) for array in arrays),
        "bytes read": hosts.main.on_host_0(lambda: bucket.control("bytes")),
        "compilations": len(compilations),
        "seconds": seconds,
    }


def restore_with_faults(url):
    """Only the last host's reads go wrong. Returns each error, and what differs afterwards."""
    saved = make_state(1, 4)
    job().save(url, saved, step=1)
    read = OrbaxReader.read

    def fail(reader, wants):
        raise OSError("The cable was pulled.")

    def spoil(reader, wants):
        return [np.zeros_like(piece) for piece in read(reader, wants)]

    results = {}
    for fault in (fail, spoil):
        if jax.process_index() == jax.process_count() - 1:
            OrbaxReader.read = fault
        try:
            job().restore(url, make_state(2, 4), step=1)
        except schemagen.SchemagenError as error:
            results[fault.__name__] = f"{type(error).__name__}: {error}"
        OrbaxReader.read = read
    results["differing"] = differing(job().restore(url, make_state(2, 4)).state, saved)
    return results
