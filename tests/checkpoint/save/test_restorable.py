"""A step that is committed can be restored."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import schemagen
from schemagen.arrays import encodings
from schemagen.checkpoint import writer
from schemagen.plan import dtypes
from tests.support import plain_orbax
from tests.support.damage import names, numbered
from tests.support.project import generate, run
from tests.support.states import assert_same

SPECS = [None, (), ("x",), (None, "y"), ("y", "x"), (("x", "y"),)]


def everything():
    return generate("all: Aux = Aux()")


def meaning(array):
    """The bits that count: a bool's truth, and a narrow type's own bits."""
    data = np.ascontiguousarray(array).view(np.uint8)
    if array.dtype == bool:
        return (data != 0).tobytes()
    return (data & (1 << min(dtypes.BITS[str(array.dtype)], 8)) - 1).tobytes()


def place(array, spec):
    # JAX would narrow a 64-bit type, and cannot hold a 6-bit one.
    if spec is None or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    if dtypes.BITS[str(array.dtype)] == 6:
        return array
    devices = np.array(jax.devices())
    mesh = Mesh(devices.reshape(min(2, devices.size), -1), ("x", "y"))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*spec)))


@pytest.mark.parametrize("dtype", dtypes.BITS)
@settings(max_examples=4)
@given(
    pattern=st.binary(min_size=1, max_size=9) | st.just(bytes(range(256))),
    columns=st.sampled_from([2, 6, 600]),
    specs=st.tuples(st.sampled_from(SPECS), st.sampled_from(SPECS)),
    compress=st.booleans(),
)
def test_any_bytes_are_refused_or_restore_exactly(
    tmp_path_factory, dtype, pattern, columns, specs, compress
):
    kind, folder = jnp.dtype(dtype), tmp_path_factory.mktemp("run")
    data = np.resize(np.frombuffer(pattern, np.uint8), 4 * columns * kind.itemsize)
    saved = place(data.view(kind).reshape(4, columns), specs[0])
    target = place(np.ones((4, columns), kind), specs[1])
    try:
        everything().save(folder, [saved], step=1, compress=compress)
    except schemagen.StateError:
        assert names(folder) == []
        return
    (restored,) = everything().restore(folder, [target]).state
    assert restored.dtype == kind
    assert meaning(np.asarray(restored)) == meaning(np.asarray(saved))


def replay_buffer():
    done = np.full(2000, 7, np.uint8)
    done[:3] = 0, 1, 0
    return {"done": done.view(bool)}


def test_each_byte_of_a_bool_restores_as_its_truth_value(tmp_path):
    state, expected = replay_buffer(), [0, 1, 0] + [1] * 1997
    with everything().open_manager(tmp_path, {"done": np.zeros(2000, bool)}, keep=1) as manager:
        manager.save(state, step=1)
        manager.save(state, step=2)
        assert manager.restore().state["done"].view(np.uint8).tolist() == expected
    assert plain_orbax.read_tree(tmp_path / "2/state")["all"]["done"].tolist() == expected
    assert state["done"].view(np.uint8)[5] == 7


def test_a_stored_step_with_such_bytes_restores(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # As an earlier release wrote it.
        patch.setattr(encodings, "canonical", lambda piece: piece)
        everything().save(tmp_path, replay_buffer(), step=1)
    restored = everything().restore(tmp_path, {"done": np.zeros(2000, bool)})
    assert restored.state["done"].view(np.uint8).tolist() == [0, 1, 0] + [1] * 1997
    assert run("verify", tmp_path).code == 0


def test_a_step_whose_index_lacks_a_chunk_is_not_committed(module, tmp_path, monkeypatch):
    write_part = writer.write_part

    def lose_the_largest(part, pieces, compress):
        return write_part(part, sorted(pieces, key=lambda piece: piece.data.nbytes)[:-1], compress)

    with module.open_manager(tmp_path, lambda: numbered(0), keep=1) as manager:
        manager.save(numbered(1), step=1)
        manager.wait()
        monkeypatch.setattr(writer, "write_part", lose_the_largest)
        manager.save(numbered(2), step=2)
        with pytest.raises(schemagen.StorageError, match=r"(?s)lacks chunks.*model\.big"):
            manager.wait()
    assert names(tmp_path) == ["1"]
    assert_same(module.restore(tmp_path, numbered(0)).state, numbered(1))


def test_keys_that_orbax_would_confuse_are_refused(tmp_path, monkeypatch):
    state = {"a": np.arange(3), "a/": np.arange(3) + 5}
    with pytest.raises(schemagen.StateError, match="both be stored as"):
        everything().save(tmp_path, state, step=1)
    with pytest.raises(schemagen.StateError, match="both be stored as"):
        everything().to_checkpoint(state)
    with monkeypatch.context() as patch:  # An earlier release saved them, and that still restores.
        patch.setattr("schemagen.state.trees.require_distinct_names", lambda leaves: None)
        everything().save(tmp_path, state, step=1)
    restored = everything().restore(tmp_path, jax.tree.map(np.zeros_like, state))
    assert restored.state["a/"].tolist() == [5, 6, 7]


def test_a_metric_that_no_reader_could_compare_is_refused(module, tmp_path):
    shutil.rmtree(tmp_path)
    with pytest.raises(schemagen.UsageError, match="too large"):
        module.save(tmp_path, numbered(1), step=1, metrics={"loss": 10**400})
    assert not tmp_path.exists()
