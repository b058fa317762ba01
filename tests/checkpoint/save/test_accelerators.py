"""What a save and a restore hold on the devices, and in host memory."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh

import schemagen
from schemagen.checkpoint.restore import tasks
from schemagen.checkpoint.save import snapshot
from schemagen.checkpoint.save.snapshot import Arena
from schemagen.hosts.machine import memory_limits
from tests.support.damage import flip_largest_chunk
from tests.support.project import generate
from tests.support.states import Bag, assert_same, assert_same_arrays, tree_leaves

SIZE = 123_456  # No other test has arrays of this size.


def arrays(seed):
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(SIZE, np.float32)) * 2 for _ in range(4)]


def live_buffers():
    """Two arrays over one buffer count once."""
    live = [array for array in jax.live_arrays() if array.shape == (SIZE,)]
    return len({array.unsafe_buffer_pointer() for array in live})


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_save_under_a_mesh(module, tmp_path, side, axis_type):
    def make(seed):
        table = np.random.default_rng(seed).standard_normal((8, 8), np.float32)
        sharded = nnx.Param(jnp.asarray(table), out_sharding=("x",))
        return {"model": Bag(sharded=sharded, whole=nnx.Param(jnp.cos(table)), rngs=nnx.Rngs(seed))}

    with jax.set_mesh(Mesh(jax.devices(), ("x",), axis_types=(axis_type,))):
        state = make(1)
        module.save(tmp_path, state, step=1)
        with module.open_manager(tmp_path, lambda: make(2), host_memory=100) as manager:
            manager.save(state, step=2)
        for step in (1, 2):
            assert_same(module.restore(tmp_path, lambda: make(2), step=step).state, make(1))


def test_a_save_holds_no_second_copy_on_the_devices(tmp_path, side, monkeypatch):
    job, state, counts = generate("all: Aux = Aux()"), arrays(1), []
    canonical = snapshot.encodings.canonical

    def count(piece):
        counts.append(live_buffers())
        return canonical(piece)

    gc.collect()
    before = live_buffers()
    monkeypatch.setattr(snapshot.encodings, "canonical", count)
    job.save(tmp_path, state, step=1)
    with job.open_manager(tmp_path, state) as manager:
        manager.save(state, step=2)
    assert counts == [before] * 8


def test_a_save_leaves_no_host_copy_on_a_live_array(tmp_path, side, monkeypatch):
    """JAX caches the copy on whichever array NumPy reads, so NumPy must read none of these."""
    fields = 'base: Frozen = Frozen(under="base")\nrest: Aux = Aux(under="rest")\n'
    job = generate(fields + 'step: Step = Step(under="step")')
    state = {"base": arrays(1), "rest": arrays(2), "step": jnp.int32(3)}
    live = {id(array) for array in jax.tree.leaves(state)}
    read, asarray = [], np.asarray

    def spy(value, *arguments, **options):
        if isinstance(value, jax.Array) and value.size > 1:
            read.append(id(value) in live)
        return asarray(value, *arguments, **options)

    monkeypatch.setattr(np, "asarray", spy)
    job.save(tmp_path, state)
    assert len(read) >= 8 and not any(read)
    assert [array._npy_value for array in jax.tree.leaves(state)] == [None] * 9


def test_an_array_in_pinned_memory_gets_a_snapshot(side):
    pinned = jax.NamedSharding(Mesh(jax.devices()[:1], ("x",)), jax.P(), memory_kind="pinned_host")
    array = jax.device_put(arrays(1)[0], pinned)
    shard = snapshot.Shard(0, ((0, SIZE),), array)
    (fetched,) = snapshot.fetch([shard], Arena())
    assert np.array_equal(fetched.data, arrays(1)[0])
    assert not np.shares_memory(fetched.data, np.asarray(array))


def test_a_fall_back_from_two_damaged_steps_holds_one_state(tmp_path, monkeypatch):
    job, counts, lock = generate("all: Aux = Aux()"), [], threading.Lock()
    for step in (1, 2, 3):
        job.save(tmp_path, arrays(step), step=step)
    flip_largest_chunk(tmp_path / "2")
    flip_largest_chunk(tmp_path / "3")
    target = [jax.ShapeDtypeStruct((SIZE,), jnp.float32)] * 4
    assemble = tasks.Task.assemble

    def count(task, pieces):
        array = assemble(task, pieces)
        with lock:
            counts.append(live_buffers())
        return array

    monkeypatch.setattr(tasks.Task, "assemble", count)
    gc.collect()
    before = live_buffers()
    with job.open_manager(tmp_path, target) as manager, pytest.warns(schemagen.SchemagenWarning):
        restored = manager.restore_or_init()
    assert (len(counts), max(counts) - before) == (12, 4)
    assert_same_arrays(tree_leaves(restored.state), tree_leaves(arrays(1)))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "4096"}),
        ("3:cpu:/a\n4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_limit_of_a_cgroup_counts(tmp_path, membership, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    machine, cgroup = memory_limits(tmp_path)
    assert cgroup.nbytes == 4096 < machine.nbytes
