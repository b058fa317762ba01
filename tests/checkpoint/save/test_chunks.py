"""How arrays are cut into chunks, and how their shards are dealt out among replicas."""

import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding

import schemagen
from schemagen.arrays import regions
from schemagen.checkpoint import readers, writer
from schemagen.checkpoint.readers.orbax import OrbaxReader
from schemagen.checkpoint.save import snapshot
from schemagen.checkpoint.save.write import deal
from schemagen.storage.files import locate
from tests.support import plain_orbax
from tests.support.project import generate, run

FLOAT32 = np.dtype(np.float32)


def on(*spec):
    return NamedSharding(Mesh(jax.devices(), ("x",)), jax.P(*spec))


def overread(shape, chunks, axis, hosts=8):
    """Returns what hosts that split an axis read in all, as a multiple of the array's size."""
    share = shape[axis] // hosts
    starts = range(0, shape[axis], share)
    touched = [math.ceil((x + share) / chunks[axis]) - x // chunks[axis] for x in starts]
    return sum(touched) * chunks[axis] / shape[axis]


@pytest.mark.parametrize("spec", [None, (), ("x",), (None, "x")])
@pytest.mark.parametrize("shape", [(8192, 28672), (128256, 4096), (32, 4096, 14336)])
def test_eight_hosts_that_split_any_axis_read_little_more_than_their_share(shape, spec):
    sharding = None if spec is None else on(*spec)
    form = writer.ZarrArray(shape, FLOAT32, sharding, None)
    chunks = writer.chunk_shape(form)
    assert math.prod(chunks) * 4 <= 32 << 20
    assert max(overread(shape, chunks, axis) for axis in range(len(shape))) <= 1.3


@settings(max_examples=300)
@given(st.lists(st.integers(1, 6000), min_size=1, max_size=3), st.data())
def test_no_chunk_spans_two_shards(sizes, data):
    axis = data.draw(st.integers(0, len(sizes) - 1))
    sizes[axis] *= jax.device_count()
    form = writer.ZarrArray(tuple(sizes), FLOAT32, on(*[None] * axis, "x"), None)
    assert form.shard[axis] % writer.chunk_shape(form)[axis] == 0


@given(st.lists(st.tuples(st.integers(0, 5000), st.integers(1, 3000)), max_size=2))
def test_groups_hold_whole_chunks_and_cover_the_array_once(axes):
    shape, chunks = tuple(size for size, _ in axes), tuple(chunk for _, chunk in axes)
    groups = list(regions.groups_of_chunks(shape, chunks))
    sizes = [math.prod(regions.shape_of(group)) for group in groups]
    assert sum(sizes) == math.prod(shape)
    assert max(sizes, default=0) <= max(2**22, math.prod(chunks))
    for group in groups:
        assert all(start % chunk == 0 for (start, _), chunk in zip(group, chunks, strict=True))


def test_a_copy_reads_small_chunks_in_groups_and_keeps_them(tmp_path, monkeypatch):
    job = generate("all: Params = Params()")
    values = np.random.default_rng(0).standard_normal((4096, 2048), np.float32)
    job.save(tmp_path / "a", {"w": values}, step=1)
    reads, read = [], OrbaxReader.read
    monkeypatch.setattr(OrbaxReader, "read", lambda *a: reads.append(a[1]) or read(*a))
    schemagen.copy(tmp_path / "a", tmp_path / "b")
    assert len(reads) == 2

    place = locate(tmp_path / "b/1")
    copied = readers.describe(place)
    (leaf,) = copied.manifest.inventory.leaves
    assert readers.open_reader(copied, place).chunk_shape(leaf) == (512, 256)
    restored = job.restore(tmp_path / "b", {"w": np.zeros_like(values)}).state
    assert np.array_equal(restored["w"], values)


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("_MIN_CHUNK_BYTES", "_MIN_ROW_BYTES"):
        monkeypatch.setattr(writer, name, 4)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 40)
    monkeypatch.setattr(writer, "chunk_shape", writer.chunk_shape.__wrapped__)
    yield
    for cached in (writer._zarr, writer._keys, writer._describe_item):
        cached.cache_clear()


def build(seed):
    rng = np.random.default_rng(seed)
    return {
        "rows": jax.device_put(rng.standard_normal((28, 26), np.float32), on("x")),
        "columns": jax.device_put(
            rng.standard_normal((3, 26, 44)).astype("bfloat16"), on(None, None, "x")
        ),
        "uneven": rng.standard_normal((7, 37)),
        "mask": jnp.asarray(rng.random((18, 22)) < 0.5),
        "narrow": jnp.asarray(rng.integers(-8, 7, (18, 26)), jnp.int4),
    }


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("host_memory", [None, 1000, "the save function"])
def test_arrays_that_are_cut_on_every_axis_come_back(tmp_path, monkeypatch, side, host_memory):
    job, state, write_part, strided = (
        generate("all: Params = Params()"),
        build(1),
        writer.write_part,
        [],
    )

    def watch(part, pieces, compress):
        for piece in pieces:
            within = regions.chunks_of(piece.data.shape, writer.chunk_shape(piece.form))
            strided.extend(not piece.data[regions.to_index(x)].flags.c_contiguous for x in within)
        return write_part(part, pieces, compress)

    monkeypatch.setattr(writer, "write_part", watch)
    if host_memory == "the save function":
        job.save(tmp_path, state, step=1)
    else:
        with job.open_manager(tmp_path, state, host_memory=host_memory) as manager:
            manager.save(state, step=1)
    assert len(strided) > 100 and not any(strided)  # TensorStore would copy a strided one.
    schemagen.copy(tmp_path, tmp_path / "copy")
    for found in (
        job.restore(tmp_path, build(2)).state,
        job.restore(tmp_path / "copy", build(2)).state,
        plain_orbax.read_tree(tmp_path / "1/state")["all"],
    ):
        assert [name for name in state if not np.array_equal(found[name], state[name])] == []
    measured = schemagen.statistics(tmp_path)[1]["uneven"]
    assert measured.rms == pytest.approx(np.sqrt(np.mean(state["uneven"] ** 2)))
    assert run("verify", tmp_path).code == 0


def test_a_shard_is_freed_once_it_is_cut(monkeypatch):
    shards = [
        snapshot.Shard(n, ((0, 4), (0, 4)), np.ones((4, 4)), chunks=(2, 2)) for n in range(99)
    ]
    originals, alive, empty = [weakref.ref(x.data) for x in shards], [], snapshot.empty

    def count(*arguments):
        alive.append(sum(each() is not None for each in originals))
        return empty(*arguments)

    monkeypatch.setattr(snapshot, "empty", count)
    assert len(snapshot.cut_into_chunks(shards)) == 4 * 99
    assert alive[-1] <= 2 * snapshot.THREADS + 2


@given(st.lists(st.integers(0, 1000)), st.sets(st.integers(0, 99), min_size=1))
def test_no_replica_gets_more_than_one_shard_above_another(sizes, hosts):
    owners = deal(sizes, sorted(hosts))
    loads = [sum(x for x, owner in zip(sizes, owners, strict=True) if owner == h) for h in hosts]
    assert sum(loads) == sum(sizes) and max(loads) - min(loads) <= max(sizes, default=0)


def test_large_and_small_leaves_that_alternate_are_dealt_evenly():
    assert deal([900, 1, 900, 1], [3, 5]) == [3, 3, 5, 5]
