"""Copies of a replicated leaf that differ between devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import schemagen
from schemagen.checkpoint.save import fingerprints
from tests.support.damage import names
from tests.support.project import generate, run
from tests.support.replicated import counting_compilations

pytestmark = pytest.mark.four_devices

FIELDS = 'params: Params = Params(under="w")\nstats: Aux = Aux(under="mean")'


def mesh():
    return Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))


def put(value, *spec):
    return jax.device_put(value, jax.NamedSharding(mesh(), jax.P(*spec)))


def state(step, drift=0.0):
    """As a batch norm leaves it that forgets to average over the devices."""
    update = jax.shard_map(
        lambda x: x[0], mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P(), check_vma=False
    )
    return {
        "w": put(jnp.arange(4.0) + step, "model"),
        "mean": update(put(jnp.array([step, step + drift], "f4"), "data")),
    }


def test_the_step_is_committed_and_marked_and_nothing_is_deleted(tmp_path, side):
    job = generate(FIELDS)
    with job.open_manager(tmp_path, state(0), keep=1) as manager:
        manager.save(state(1), step=1)
        manager.save(state(2, drift=7.5), step=2)
        with pytest.raises(schemagen.StateError, match="may_drift") as refusal:
            manager.wait()
    assert refusal.value.problems == ("mean",)
    assert [info.step for info in schemagen.steps(tmp_path)] == [1, 2]
    assert job.restore(tmp_path, state(0)).state["mean"] == 2
    assert "first is stored: mean" in run("show", tmp_path).out
    assert schemagen.prune(tmp_path, keep=1).deleted == {}

    with (
        job.open_manager(tmp_path, state(0)) as manager,
        pytest.raises(schemagen.MismatchError, match="may_drift"),
    ):
        manager.restore_or_init()
    with generate(FIELDS, 'may_drift=["mean"]').open_manager(tmp_path, state(0), keep=1) as manager:
        assert manager.restore_or_init().state["mean"] == 2
        manager.save(state(3, drift=1), step=3)
    assert names(tmp_path) == ["3"]
    assert job.restore(tmp_path, state(0)).state["mean"] == 3


@pytest.mark.parametrize("role", ["Aux", "Frozen"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int4", "complex64", "key"])
def test_one_element_of_one_shard(tmp_path, dtype, role):
    sharding = jax.NamedSharding(mesh(), jax.P("model"))
    shards = [np.zeros((3, 2), "uint32" if dtype == "key" else jnp.dtype(dtype)) for _ in range(4)]
    shards[3][2, 1] = 1
    leaf = jax.make_array_from_single_device_arrays(
        (6, 2), sharding, jax.device_put(shards, jax.devices())
    )
    if dtype == "key":
        leaf = jax.random.wrap_key_data(leaf)
    job = generate(FIELDS.replace("Aux", role))
    with pytest.raises(schemagen.StateError, match="copies differ") as refusal:
        job.save(tmp_path, state(1) | {"mean": leaf}, step=1)
    assert refusal.value.problems == ("mean",)
    assert run("verify", tmp_path).code == 0


def test_equal_nans_are_equal_and_a_donated_state_is_still_compared(tmp_path):
    drifted = state(1, drift=1) | {"w": put(jnp.full(4, jnp.nan))}
    job = generate("all: Aux = Aux()")
    with (
        pytest.raises(schemagen.StateError) as refusal,
        job.open_manager(tmp_path, state(0)) as manager,
    ):
        manager.save(drifted, step=1)
        jax.jit(lambda tree: jax.tree.map(jnp.zeros_like, tree), donate_argnums=0)(drifted)
    assert refusal.value.problems == ("mean",)


def test_each_shape_is_compiled_once_and_needs_no_room(tmp_path):
    job = generate("all: Aux = Aux()")
    leaves = [put(np.full((13, 17 + number % 3), number, "f4")) for number in range(9)]
    with counting_compilations() as compilations:
        job.save(tmp_path, leaves, step=1)
        job.save(tmp_path, leaves, step=2)
    assert len(compilations) == 3
    shard = jax.ShapeDtypeStruct((4096, 8192), "float32")
    assert (
        jax.jit(fingerprints.fingerprint)
        .lower(shard)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        < 1 << 20
    )


def test_a_frozen_array_whose_numpy_buffer_changes(tmp_path):
    room = np.zeros(1024 + 16, "f4")
    start = -room.ctypes.data % 64 // 4
    buffer = room[start : start + 1024]
    both = {"w": np.ones(4, "f4"), "mean": jax.device_put(buffer, jax.devices("cpu")[0])}
    with generate(FIELDS.replace("Aux", "Frozen")).open_manager(tmp_path, both) as manager:
        manager.save(both, step=1)
        buffer[5] = 1
        assert both["mean"][5] == 1
        with pytest.raises(schemagen.StateError, match="Frozen leaves have changed"):
            manager.save(both, step=2)


def test_each_of_many_leaves_of_one_shape_is_compared_with_its_own_copies(tmp_path):
    leaves = [put(np.full(4, number, "f4")) for number in range(40)]
    for number in (3, 17, 39):
        copies = [x.data + (x.device.id == 2) for x in leaves[number].addressable_shards]
        leaves[number] = jax.make_array_from_single_device_arrays((4,), leaves[0].sharding, copies)
    with pytest.raises(schemagen.StateError) as refusal:
        generate("all: Aux = Aux()").save(tmp_path, leaves, step=1)
    assert refusal.value.problems == ("3", "17", "39")
