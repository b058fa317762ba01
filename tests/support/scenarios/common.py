"""The states, the meshes and the small helpers that several scenarios share."""

import contextlib
import resource
import signal
import threading
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh

import schemagen
from schemagen.arrays import placement
from schemagen.storage import commits
from tests.support import states
from tests.support.project import standard
from tests.support.scenarios import HOST

module = standard()
ODD_FLOATS = np.array([0x80000000, 0x00000001, 0x7FA00000, 0x3F800000], np.uint32).view(np.float32)


def mesh(shape=(2, 2)):
    return Mesh(np.reshape(jax.devices(), shape), ("replica", "model"))


def make(seed=0, width=8):
    model = states.Net(nnx.Rngs(seed), width)
    table = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
    model.table = nnx.Variable(jnp.asarray(table), out_sharding=(None, "model"))
    model.weak = nnx.Variable(jnp.full(4, seed + 0.5), out_sharding=("model",))
    model.odd = nnx.Variable(jnp.asarray(ODD_FLOATS if seed == 0 else np.zeros(4, np.float32)))
    return states.with_optimizer(model)


def other():
    return make(9)


def fingerprint(state):
    """The bits of this host's shards."""
    found = {}
    for path, value in states.leaves(state).items():
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        shards = (
            [shard.data for shard in value.addressable_shards]
            if isinstance(value, jax.Array)
            else [value]
        )
        found[path] = [np.asarray(shard).tobytes() for shard in shards]
    return found | {"model/cache": None}


def train(state, start, stop, manager=None):
    with jax.set_mesh(mesh()):
        for step in range(start, stop):
            states.train_step(state, step)
            if manager:
                manager.save(state, step=step + 1)
    return state


def fresh():
    with jax.set_mesh(mesh()):
        return make()


def barrier():
    multihost_utils.sync_global_devices("barrier")


def outcome(action):
    """The error that it raises, or its result."""
    try:
        return action()
    except schemagen.SchemagenError as error:
        return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def file_size_limit(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failing_devices():
    return mock.patch.object(placement, "to_device", side_effect=MemoryError("It is full."))


def open_tiers(root, target=other, schema=module):
    local = Path(root, f"local{HOST}")
    return schema.open_manager(
        Path(root, "run"), target, mesh=mesh(), every=4, local_directory=local
    )


def sharded(seed=1, spec=("replica", "model")):
    table = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
    model = states.Bag(table=nnx.Param(jnp.asarray(table), out_sharding=spec), rngs=nnx.Rngs(seed))
    return {"model": model}


@contextlib.contextmanager
def held_commits(run):
    """Commits in `run` wait until the event is set."""
    released, commit = threading.Event(), commits.ByRename.commit

    def held(self, staging):
        if staging.step.parent.url == str(run):
            assert released.wait(60), "a local save has waited for the persistent one"
        commit(self, staging)

    commits.ByRename.commit = held
    try:
        yield released
    finally:
        released.set()
        commits.ByRename.commit = commit


def local_bytes(arrays):
    return {
        path: [states.to_numpy(s.data).tobytes() for s in x.addressable_shards]
        for path, x in arrays.items()
    }
