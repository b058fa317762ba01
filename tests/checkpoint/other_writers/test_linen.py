"""NNX to Linen and back, through plain, strict Orbax."""

import numpy as np
import pytest
from flax import nnx

import schemagen
from tests.support import linen, plain_orbax
from tests.support.optimizers import with_both_rates
from tests.support.project import standard
from tests.support.states import (
    assert_same,
    assert_same_arrays,
    batch,
    leaves,
    other_seed,
    trained,
    tree_leaves,
)

OPTIMIZERS = with_both_rates()


@nnx.jit
def _update(state, x):
    grads = nnx.grad(lambda model: ((model(x) - 0.5) ** 2).mean())(state["model"])
    state["optimizer"].update(state["model"], grads)


def assert_twins(nnx_state, linen_state):
    """Pairs leaves by their paths, which differ only in their roots and the `params` level."""
    expected = {}
    for path, value in tree_leaves(linen_state).items():
        if path.startswith("params/"):
            expected[path.replace("params/params/", "model/")] = value
        elif path == "step":
            expected["optimizer/step"] = np.uint32(value)
        else:
            expected["optimizer/" + path.replace("/params/", "/")] = value
    assert_same_arrays(leaves(nnx_state), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_both_ways(name, tmp_path):
    tx, module = OPTIMIZERS[name], standard("linen")
    state = linen.nnx_state(0, tx)
    for step in range(3):
        _update(state, batch(step))
    module.save(tmp_path, state)
    twin = plain_orbax.restore(tmp_path, 3, items=linen.linen_state(5, tx))["items"]
    assert_twins(state, twin)

    for step in (3, 4):
        twin = linen.linen_step(twin, step)
    plain_orbax.save(tmp_path, 5, items=twin)
    assert plain_orbax.structure(tmp_path / "3/items") == plain_orbax.structure(
        tmp_path / "5/items"
    )
    restored = module.restore(tmp_path, lambda: linen.nnx_state(9, tx))
    assert (restored.step, restored.report) == (5, schemagen.Report())
    assert_twins(restored.state, twin)


def test_aux_is_an_item_of_its_own_and_batch_statistics_are_where_linen_has_them(tmp_path):
    standard("linen").save(tmp_path, trained())
    items, aux = (
        tree_leaves(plain_orbax.read_tree(tmp_path / "3" / name)) for name in ("items", "nnx_aux")
    )
    assert {path.split("/")[0] for path in items} == {"params", "opt_state", "step", "batch_stats"}
    assert sorted(aux) == ["model/drop/rngs/count", "model/drop/rngs/key", "model/seen"]
    assert np.array_equal(items["batch_stats/norm/mean"], trained()["model"].norm.mean[...])


def test_the_linen_layout_needs_the_live_optimizer_to_write_but_not_to_read(tmp_path):
    module = standard("linen")
    with pytest.raises(schemagen.StateError, match="needs the live optimizer"):
        module.save(tmp_path, nnx.state(trained()))
    module.save(tmp_path, trained())
    assert_same(module.restore(tmp_path, nnx.state(other_seed())).state, trained())


def test_either_kind_of_state_restores_into_the_other(any_layout, tmp_path):
    twin = linen.trained_linen()
    any_layout.save(tmp_path / "linen", twin)
    state = any_layout.restore(tmp_path / "linen", linen.nnx_state).state
    assert_twins(state, twin)
    any_layout.save(tmp_path / "nnx", state)
    assert_twins(state, any_layout.restore(tmp_path / "nnx", linen.linen_state(5)).state)


def test_plain_orbax_to_a_linen_target(module, tmp_path):
    plain_orbax.save(tmp_path, 3, items=linen.trained_linen())
    restored = module.restore(tmp_path, linen.linen_state(5)).state
    assert_same_arrays(tree_leaves(restored), tree_leaves(linen.trained_linen()))
