"""Training goes on while a save is in flight."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from schemagen.arrays import regions
from schemagen.checkpoint import writer
from schemagen.checkpoint.save import write
from schemagen.checkpoint.save.snapshot import Arena
from tests.support.project import generate
from tests.support.states import Bag, assert_same, assert_same_arrays, tree_leaves


def test_the_state_may_change_once_save_returns(module, tmp_path, side):
    buffer = regions.empty((1 << 22,), np.dtype("float32"))
    buffer[:] = 1
    aliased = jax.device_put(buffer.copy() + 0 if side == "accelerator" else buffer)
    model = Bag(
        aliased=nnx.Param(aliased),
        host=nnx.Variable(np.ones(1 << 20)),
        donated=nnx.Param(jnp.ones(1 << 22)),
    )
    target = {"model": nnx.clone(model)}
    with module.open_manager(tmp_path, target) as manager:
        manager.save({"model": model}, step=1)
        buffer[:] = 2
        model.host.get_value()[:] = 2
        jax.jit(lambda x: x + 1, donate_argnums=0)(model.donated.get_value()).block_until_ready()
        restored = manager.restore().state["model"]
    assert all(
        (x.get_value() == 1).all() for x in (restored.aliased, restored.host, restored.donated)
    )


def test_the_save_function_lets_go_of_the_memory_that_it_shared(module, tmp_path):
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    model = Bag(donated=nnx.Param(jnp.asarray(weights) * 1), strided=nnx.Variable(weights.T[::2]))
    expected = {"model": jax.tree.map(np.array, model)}
    module.save(tmp_path, {"model": model}, step=1)
    jax.jit(lambda x: x + 1, donate_argnums=0)(model.donated.get_value()).block_until_ready()
    assert model.donated.get_value().is_deleted()
    weights[:] = 0
    assert_same(module.restore(tmp_path, jax.tree.map(np.zeros_like, expected)).state, expected)


def test_a_save_in_flight_holds_no_more_than_its_host_memory(tmp_path, monkeypatch, side):
    def make(seed):
        return [jnp.full(1 << 18, seed + n, jnp.float32) for n in range(16)]

    job, state, kept, fetch = generate("all: Aux = Aux()"), make(1), [], write.fetch
    monkeypatch.setattr(
        write, "fetch", lambda x, *arena: kept.append(sum(s.nbytes for s in x)) or fetch(x, *arena)
    )
    with job.open_manager(tmp_path, make(9), host_memory=4 << 20) as manager:
        manager.save(state, step=1)
        for array in state:
            array.delete()
        assert_same_arrays(*map(tree_leaves, (manager.restore().state, make(1))))
    assert (max(kept), sum(kept)) == (4 << 20, 16 << 20)


@pytest.mark.parametrize(
    ("leaves_that_fit", "expected"),
    [
        (3, [(1, 0), (1, 1), *[(1, 2)] * 7, (3, 0)]),
        (2, [(1, 0), *[(1, 1)] * 9, (2, 0)]),
        (1, [(1, 0)] * 12),
    ],
)
def test_batches_overlap_within_host_memory_and_orbax_reads_them(
    tmp_path, monkeypatch, side, leaves_that_fit, expected
):
    state = {f"leaf{n}": jnp.arange(1 << 10, dtype=jnp.float32) + n for n in range(12)}
    in_flight, parts, beside_a_fetch = set(), [], []
    write_part, fetch = writer.write_part, write.fetch

    def watch_write(part, pieces, compress):
        finish = write_part(part, pieces, compress)
        parts.append(part.name)
        in_flight.add(part.name)
        return lambda: (finish(), in_flight.remove(part.name))

    def watch_fetch(shards, *arena):
        if shards:
            beside_a_fetch.append((len(shards), len(in_flight)))
        return fetch(shards, *arena)

    monkeypatch.setattr(writer, "write_part", watch_write)
    monkeypatch.setattr(write, "fetch", watch_fetch)
    job = generate("all: Aux = Aux()")
    with job.open_manager(tmp_path, state, host_memory=leaves_that_fit << 12) as manager:
        manager.save(state, step=1)
    assert beside_a_fetch == expected
    assert len(set(parts)) == len(parts) == len(expected)
    with ocp.StandardCheckpointer() as checkpointer:
        found = checkpointer.restore(tmp_path / "1" / "state")
    assert_same_arrays(tree_leaves(found), tree_leaves(job.to_checkpoint(state)))


@pytest.mark.slow
def test_a_long_prime_axis_is_saved_in_a_few_chunks(tmp_path):
    job, size = generate("all: Aux = Aux()"), 536_870_923
    vector = np.zeros(size, np.float32)
    vector[:: size // 7] = 3
    job.save(tmp_path, [vector], step=1, compress=True)
    (restored,) = job.restore(tmp_path, [jax.ShapeDtypeStruct((size,), jnp.float32)]).state
    assert np.array_equal(restored, vector)


def test_an_arena_that_is_used_while_it_is_prepared_keeps_its_values():
    ones = np.ones(1 << 26, np.uint8)
    for _ in range(3):
        arena = Arena()
        arena.prepare(ones.nbytes, 1)
        (copy,) = arena.empty_like_all([ones])
        copy[::-1] = ones
        for thread in threading.enumerate():
            if thread.name == "schemagen-arena":
                thread.join()
        assert copy.all()


def test_an_arena_is_released_even_if_its_lock_never_is():
    """As in a child that was forked while the pages were being touched."""
    arena = Arena()
    (before,) = arena.empty_like_all([np.ones(8)])
    with arena._lock:
        arena.release()
    assert not np.shares_memory(before, arena.empty_like_all([np.ones(8)])[0])
