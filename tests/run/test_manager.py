"""The manager's interface, on one host."""

import signal

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh
from orbax.checkpoint.experimental.emergency import checkpoint_manager as orbax_emergency

import schemagen
from tests.support import linen, plain_orbax
from tests.support.history import crashing
from tests.support.project import standard
from tests.support.states import (
    Bag,
    assert_same,
    assert_same_arrays,
    files,
    make_state,
    nudge,
    other_seed,
    train,
    train_step,
    trained,
    tree_leaves,
)


def steps_in(directory):
    return sorted(int(path.name) for path in directory.glob("[0-9]*"))


def test_the_loop_resumes_where_it_stopped(module, tmp_path):
    for stop, resumes_at in ((5, 0), (9, 5)):
        with module.open_manager(tmp_path / "run", make_state, every=2, keep=3) as manager:
            restored = manager.restore_or_init()
            assert (restored.step, restored.path is None) == (resumes_at, resumes_at == 0)
            for step in range(restored.step, stop):
                train_step(restored.state, step)
                assert manager.save(restored.state) == (step % 2 == 1)
            assert manager.latest_step() == stop - 1
    assert steps_in(tmp_path / "run") == [6, 8, 9]
    assert_same(restored.state, trained(9))


def test_which_steps_are_saved_skipped_or_refused(module, tmp_path):
    state = trained()
    with module.open_manager(tmp_path, other_seed, every=2) as manager:
        assert manager.save(state, step=1) is False
        assert manager.save(state, step=2) and manager.save(state, step=5, force=True)
        assert manager.save(state, step=5, force=True) is False
        for step, message in ((2, "exists already"), (4, "below the latest")):
            with pytest.raises(schemagen.StepError, match=message):
                manager.save(state, step=step)
    with module.open_manager(tmp_path, other_seed, every=2) as manager:
        manager.restore_or_init()
        assert manager.save(state, step=5, force=True) is False
    assert steps_in(tmp_path) == [2, 5]
    with pytest.raises(schemagen.UsageError, match="closed"):
        manager.save(state, step=6)


def test_a_state_that_the_target_could_not_restore_is_refused(module, tmp_path):
    with module.open_manager(tmp_path, other_seed) as manager:
        with pytest.raises(schemagen.MismatchError, match="model/stem/kernel"):
            manager.save(make_state(width=4), step=1)
        assert manager.latest_step() is None


def test_opening_and_restoring_create_nothing(module, tmp_path):
    with module.open_manager(tmp_path / "run", other_seed) as manager:
        with pytest.raises(schemagen.CheckpointNotFoundError):
            manager.restore()
        assert_same(manager.restore_or_init().state, other_seed())
    assert files(tmp_path) == {}


def test_a_live_target_may_be_trained_and_donated_before_it_is_restored(module, tmp_path):
    state = train(make_state(), 0, 3)
    with module.open_manager(tmp_path, state) as manager:
        manager.save(state)
        nnx.jit(lambda s: nudge(s, 1) and None, donate_argnums=0)(state)
        assert manager.restore().state is state
    assert_same(state, trained())


def test_sigterm_saves_at_the_next_call_and_is_given_back(module, tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with (
        pytest.raises(schemagen.Preempted),
        module.open_manager(tmp_path, other_seed, every=100) as manager,
    ):
        assert not manager.save(trained(1), step=1)
        signal.raise_signal(signal.SIGTERM)
        assert not manager.preempted
        assert manager.save(trained(3), step=3)
        assert manager.preempted
        assert_same(module.restore(tmp_path, other_seed).state, trained(3))
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("shape", [None, (4,), (2, 2)])
@pytest.mark.four_devices
def test_a_round_trip_through_the_real_emergency_manager(any_layout, tmp_path, shape):
    def make(state):
        state["model"].tokens = nnx.Variable(
            np.array(5_000_000_000 * int(state["model"].seen[...] > 0))
        )
        return state

    def target():
        state = other_seed()
        state["model"].tokens = nnx.Variable(np.array(0))
        return state

    mesh = shape and Mesh(np.reshape(jax.devices(), shape), ("replica", "model")[: len(shape)])
    options = {"mesh": mesh, "local_directory": tmp_path / "local", "every": 3}
    with crashing(any_layout.open_manager(tmp_path / "run", target, **options)) as manager:
        for step in (3, 4):
            assert manager.save(make(trained(step)))
    with any_layout.open_manager(tmp_path / "run", target, **options) as manager:
        restored = manager.restore_or_init()
    assert (restored.path.parent.name, steps_in(tmp_path / "run")) == ("local", [3])
    assert_same(restored.state, make(trained(4)))
    item = tmp_path / "run/3" / ("default" if shape == (2, 2) else "state")
    assert set(plain_orbax.read_tree(item)) >= {"params", "opt_state", "step", "nnx_aux"}
    assert_same(any_layout.restore(tmp_path / "run", target).state, make(trained(3)))


@pytest.mark.parametrize("times", [1, 2])
def test_a_clean_close_takes_a_last_local_step_to_the_run(module, tmp_path, times):
    options = {"local_directory": tmp_path / "local", "every": 3}
    with module.open_manager(tmp_path / "run", other_seed, **options) as manager:
        manager.save(trained(3))
        last = trained(4)
        for _ in range(times):
            manager.save(last)
    assert steps_in(tmp_path / "run") == [3, 4]
    assert_same(module.restore(tmp_path / "run", other_seed).state, trained(4))


@pytest.mark.parametrize("shape", [(1, 4), (2, 2)])
@pytest.mark.parametrize("layout", ["native", "maxtext"])
@pytest.mark.four_devices
def test_abstract_partition_fits_an_emergency_manager_of_your_own(layout, tmp_path, shape):
    module, mesh = standard(layout), Mesh(np.reshape(jax.devices(), shape), ("replica", "model"))
    abstract = module.abstract_partition(other_seed, mesh=mesh)
    assert set(abstract) == {"params", "opt_state", "step", "nnx_aux"}
    tree = jax.device_put(
        module.to_checkpoint(trained()), jax.tree.map(lambda x: x.sharding, abstract)
    )
    with orbax_emergency.CheckpointManager(tmp_path, tmp_path / "run", mesh, abstract) as manager:
        manager.save(3, ocp.args.Composite(state=ocp.args.PyTreeSave(tree)), force=True)
        manager.wait_until_finished()
        assert_same(module.from_checkpoint(manager.restore(3).state, other_seed), trained())
    assert_same(module.restore(tmp_path / "run", other_seed).state, trained())


@pytest.mark.four_devices
def test_an_array_sharded_over_the_replica_axis_is_refused_at_open(module, tmp_path):
    def factory():
        return {
            "model": Bag(w=nnx.Param(jnp.ones((4, 4)), out_sharding=(("replica", "model"), None)))
        }

    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("replica", "model"))
    with pytest.raises(schemagen.UsageError, match=r"(?s)'replica'.*model/w"):
        module.open_manager(tmp_path, factory, mesh=mesh, local_directory=tmp_path / "local")


@pytest.mark.parametrize("steps", [0, 3])
def test_a_linen_train_state_passes_through_unchanged(any_layout, tmp_path, steps):
    state = linen.trained_linen(steps=steps)
    assert any_layout.to_checkpoint(state) is state
    assert jax.tree.structure(any_layout.abstract_partition(state)) == jax.tree.structure(state)
    any_layout.save(tmp_path, state)
    (item,) = (path.name for path in (tmp_path / str(steps)).iterdir() if path.is_dir())
    results = [
        any_layout.restore(tmp_path, linen.linen_state(5)).state,
        any_layout.restore(tmp_path, lambda: linen.linen_state(5)).state,
        any_layout.from_checkpoint(state, linen.linen_state(5)),
    ]
    for result in results:
        assert jax.tree.structure(result) == jax.tree.structure(state)
        assert_same_arrays(tree_leaves(result), tree_leaves(state))
    plain = plain_orbax.restore(tmp_path, steps, **{item: linen.linen_state(5)})[item]
    assert_same_arrays(tree_leaves(plain), tree_leaves(state), without=["step"])
    assert plain.step == steps
