"""Saves and restores under JAX's transfer guard, with layouts, and with reduced shardings."""

import gc
import tracemalloc
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from flax.training.train_state import TrainState
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding

import schemagen
from tests.support import plain_orbax
from tests.support.project import generate
from tests.support.states import assert_same, make_state, trained

COLUMN_MAJOR = Layout((1, 0))


def table(seed, shape=(4, 8)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.fixture
def guarded(monkeypatch):
    """Forbids implicit transfers on all threads. JAX lets any read from a CPU pass, so this checks."""
    asarray = np.asarray

    def checked(value, *arguments, **options):
        is_guarded = jax.config.jax_transfer_guard_device_to_host == "disallow"
        assert not (is_guarded and isinstance(value, jax.Array))
        return asarray(value, *arguments, **options)

    def during(action):
        with monkeypatch.context() as patch:
            patch.setattr(np, "asarray", checked)
            jax.config.update("jax_transfer_guard", "disallow")
            try:
                return action()
            finally:
                jax.config.update("jax_transfer_guard", "allow")

    return during


def test_a_whole_life_under_the_transfer_guard(module, tmp_path, guarded, side):
    mesh, loss = Mesh(jax.devices(), ("x",)), jnp.float32(0.5)
    with jax.set_mesh(mesh):
        state = trained(2)

    def life():
        module.save(tmp_path / "base", state, metrics={"loss": loss})
        with module.open_manager(tmp_path / "run", make_state, mesh=mesh) as manager:
            manager.restore_or_init(init_from=tmp_path / "base")
            manager.save(state, metrics={"loss": loss}, extras={"seen": loss})
        with module.open_manager(tmp_path / "run", make_state, mesh=mesh) as manager:
            resumed = manager.restore_or_init().state
        module.export_weights(tmp_path / "weights", resumed)
        module.import_weights(tmp_path / "weights", make_state)
        resumed = module.from_checkpoint(module.to_checkpoint(resumed), make_state)
        return resumed, module.restore(tmp_path / "base", make_state).state

    for restored in guarded(life):
        assert_same(restored, state)


def test_an_abstract_target_keeps_its_layout(tmp_path):
    job = generate("all: Aux = Aux()")
    place = Format(COLUMN_MAJOR, NamedSharding(Mesh(jax.devices(), ("x",)), jax.P("x")))
    job.save(tmp_path, {"w": jax.device_put(table(1), place)}, step=1)
    target = {"w": jax.ShapeDtypeStruct((4, 8), jnp.float32, sharding=place)}
    restored = job.restore(tmp_path, target).state["w"]
    assert np.array_equal(jax.jit(jnp.negative, in_shardings=place)(restored), -table(1))


@pytest.mark.parametrize("memory", ["device", "pinned_host"])
def test_a_save_keeps_no_copy_of_an_array_with_a_layout(tmp_path, side, memory):
    sharding = NamedSharding(Mesh(jax.devices()[:1], ("x",)), jax.P(), memory_kind=memory)
    tables = [table(seed, (512, 1024)) for seed in range(8)]
    state = [jax.device_put(each, Format(COLUMN_MAJOR, sharding)) for each in tables]
    job = generate("all: Aux = Aux()")
    job.save(tmp_path, state[:1] * 8, step=1)  # So that what is imported does not count.
    tracemalloc.start()
    with job.open_manager(tmp_path, state, host_memory=tables[0].nbytes) as manager:
        manager.save(state, step=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * tables[0].nbytes
    assert np.array_equal(job.restore(tmp_path, state).state, tables)


@pytest.fixture
def explicit_mesh():
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        yield mesh


@pytest.mark.four_devices
@pytest.mark.usefixtures("explicit_mesh")
def test_a_reduced_array_comes_back_reduced(tmp_path):
    def make(seed=9):
        return {"w": jax.reshard(jnp.asarray(table(seed)), jax.P("x", None, reduced={"y"}))}

    job, state = generate("all: Aux = Aux()"), make(1)
    job.save(tmp_path, state, step=1)
    for target in (make, make()):
        restored = job.restore(tmp_path, target).state["w"]
        assert restored.sharding == state["w"].sharding and np.array_equal(restored, table(1))
    with jax.set_mesh(None):
        assert np.array_equal(plain_orbax.read_tree(tmp_path / "1/state")["all"]["w"], table(1))


@pytest.mark.four_devices
@pytest.mark.usefixtures("explicit_mesh")
def test_an_unreduced_array_is_refused_at_the_start(tmp_path):
    def make():
        x = jax.reshard(jnp.asarray(table(1)), jax.P(None, "y"))
        return {"grads": jnp.dot(x, x.T, out_sharding=jax.P(unreduced={"y"}))}

    job = generate("all: Aux = Aux()")
    for target in (make, make()):
        with pytest.raises(schemagen.StateError, match="grads is unreduced"):
            job.open_manager(tmp_path, target)
    with pytest.raises(schemagen.StateError, match="grads is unreduced"):
        job.save(tmp_path, make(), step=1)
    assert list(tmp_path.iterdir()) == []


def test_a_static_field_may_hold_an_array_and_is_not_kept_alive(tmp_path):
    class State(TrainState):
        mask: Any = struct.field(pytree_node=False)

    job, tx = (
        generate(
            'params: Params = Params(under="params")\nrest: Aux = Aux()', 'items={"state": ""}'
        ),
        optax.sgd(0.1),
    )
    for step in (1, 2):
        state = State.create(apply_fn=None, params={"w": table(step)}, tx=tx, mask=np.arange(3))
        job.save(tmp_path, state, step=step)
    assert np.array_equal(schemagen.load(tmp_path)["params/w"], table(2))
    mask = weakref.ref(state.mask)
    del state
    gc.collect()
    assert mask() is None
