"""Sharded states, on Auto and Explicit axes."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import schemagen
from tests.support import plain_orbax
from tests.support.project import generate
from tests.support.states import (
    Bag,
    assert_same,
    leaves,
    nudge,
    other_seed,
    trained,
    with_optimizer,
)

pytestmark = pytest.mark.slow

AXES = pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=str)


def mesh_of(shape, axes=AxisType.Auto):
    devices = jax.devices()[: shape[0] * shape[1]]
    return jax.make_mesh(shape, ("x", "y"), axis_types=(axes, axes), devices=devices)


def make(seed=2):
    rngs = nnx.Rngs(seed)
    model = Bag(
        rows=nnx.Param(rngs.normal((8, 4)), out_sharding=("x", None)),
        both=nnx.Param(rngs.normal((4, 6, 8)), out_sharding=(None, "x", "y")),
        plain=nnx.Param(rngs.normal((3,))),
        weak=nnx.Variable(jnp.full((4,), seed + 0.5), out_sharding=("x",)),
        cache=nnx.Cache(jnp.full((4, 4), 7.0), out_sharding=(None, "y")),
        rngs=rngs,
    )
    return with_optimizer(model)


def saved(module, directory, axes=AxisType.Auto):
    with jax.set_mesh(mesh_of((2, 2), axes)):
        state = nudge(make(1))
    module.save(directory, state)
    return state


def assert_sharded_as_declared(state, mesh):
    expected = {"rows": P("x"), "weak": P("x"), "both": P(None, "x", "y"), "cache": P(None, "y")}
    for path, array in leaves(state).items():
        wanted = NamedSharding(mesh, expected.get(path.rpartition("/")[2], P()))
        assert array.sharding.is_equivalent_to(wanted, array.ndim), path


@AXES
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 4)])
def test_saved_on_four_devices_and_restored_on_others(module, tmp_path, axes, shape):
    state, mesh = saved(module, tmp_path, axes), mesh_of(shape, axes)
    restored = module.restore(tmp_path, make, mesh=mesh).state
    assert_same(restored, state)
    assert_sharded_as_declared(restored, mesh)
    assert restored["model"].cache[...].max() == 7
    assert restored["model"].weak.get_value().weak_type == state["model"].weak.get_value().weak_type
    with jax.set_mesh(mesh):
        assert int(nudge(restored, 1)["optimizer"].step[...]) == 3


@AXES
def test_the_mesh_may_come_from_the_context_the_target_or_the_tree(module, tmp_path, axes):
    state, mesh = saved(module, tmp_path, axes), mesh_of((2, 1), axes)
    with jax.set_mesh(mesh):
        live, ambient = make(), module.restore(tmp_path, make).state
    tree = plain_orbax.restore(tmp_path, 2, state=module.abstract_partition(make, mesh=mesh)).state
    for restored in (
        ambient,
        module.restore(tmp_path, live).state,
        module.from_checkpoint(tree, make),
    ):
        assert_same(restored, state)
        assert_sharded_as_declared(restored, mesh)


@AXES
def test_an_abstract_mesh_is_rebound(module, tmp_path, axes):
    state, mesh = saved(module, tmp_path, axes), mesh_of((2, 1), axes)
    with jax.set_mesh(mesh):
        abstract = nnx.state(nnx.eval_shape(make), nnx.Not(nnx.Cache))
    restored = module.restore(tmp_path, abstract, mesh=mesh).state
    assert_same(restored, state)
    assert_sharded_as_declared(restored, mesh)


def test_sharding_by_an_operation_on_explicit_axes(module, tmp_path):
    def factory():
        return {"model": Bag(w=nnx.Param(jnp.ones((4, 4), out_sharding=P(None, "y"))))}

    mesh = mesh_of((2, 2), AxisType.Explicit)
    module.save(tmp_path, {"model": Bag(w=nnx.Param(jnp.eye(4)))}, step=1)
    restored = module.restore(tmp_path, factory, mesh=mesh).state["model"].w.get_value()
    assert (restored.sharding.spec, restored.tolist()) == (P(None, "y"), jnp.eye(4).tolist())


def test_a_live_target_keeps_its_own_mesh(module, tmp_path):
    state, mesh = saved(module, tmp_path), mesh_of((2, 1))
    with jax.set_mesh(mesh):
        target = make()
    assert_sharded_as_declared(module.from_checkpoint(module.to_checkpoint(state), target), mesh)
    assert_same(target, state)


def test_a_fresh_run_is_built_on_the_mesh(module, tmp_path):
    with module.open_manager(tmp_path, make, mesh=mesh_of((2, 2))) as manager:
        assert_sharded_as_declared(manager.restore_or_init().state, mesh_of((2, 2)))


def test_a_sharded_factory_without_a_mesh_asks_for_one(module, tmp_path):
    saved(module, tmp_path)
    with pytest.raises(schemagen.StateError, match="pass `mesh=`"):
        module.restore(tmp_path, make)


def test_without_a_mesh_arrays_stay_free_to_join_any(module, tmp_path):
    module.save(tmp_path, trained())
    assert not any(x.committed for x in leaves(module.restore(tmp_path, other_seed).state).values())


def test_a_new_run_and_its_resume_lie_on_the_mesh_that_is_passed(tmp_path):
    job, passed = generate("all: Params = Params()"), mesh_of((4, 1))

    def on_its_own_mesh():
        return {"w": jax.device_put(jnp.arange(8.0), NamedSharding(mesh_of((2, 2)), P("x")))}

    for step in (1, 2):
        with job.open_manager(tmp_path, on_its_own_mesh, mesh=passed) as manager:
            state = manager.restore_or_init().state
            assert state["w"].sharding == NamedSharding(passed, P("x"))
            assert state["w"].tolist() == [each + step - 1 for each in range(8)]
            manager.save({"w": state["w"] + 1}, step=step)
