"""Trees that something else wrote."""

import re

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import schemagen
from schemagen import Drop, Rename
from tests.support import plain_orbax
from tests.support.optimizers import optimizers
from tests.support.project import standard
from tests.support.states import (
    Bag,
    assert_same,
    leaves,
    nudge,
    other_seed,
    trained,
    with_optimizer,
)


@pytest.mark.parametrize("form", [nnx.state, lambda state: nnx.to_pure_dict(nnx.state(state))])
def test_plain_nnx_state_with_or_without_the_value_suffix(module, tmp_path, form):
    def make(state, seed):
        model = state["model"]
        model.value = Bag(value=nnx.Variable(jnp.full(2, seed)))
        model.many = nnx.Variable({"a": jnp.full(2, seed)})
        model.bare = jnp.full(3, seed)
        return state

    plain_orbax.save_tree(tmp_path / "tree", form(make(trained(), 1)))
    with pytest.warns(schemagen.SchemagenWarning, match="model/cache"):
        restored = module.restore(tmp_path / "tree", lambda: make(other_seed(), 2))
    assert_same(restored.state, make(trained(), 1))
    assert (restored.step, restored.report) == (3, schemagen.Report(ignored=("model/cache",)))


@pytest.mark.parametrize("options", [{"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_other_storage_formats_and_step_names(module, tmp_path, options):
    handler = ocp.PyTreeCheckpointHandler(**options)
    settings = ocp.CheckpointManagerOptions(step_prefix="checkpoint", step_format_fixed_length=6)
    with ocp.CheckpointManager(tmp_path, options=settings, item_handlers=handler) as manager:
        manager.save(3, args=ocp.args.PyTreeSave(module.to_checkpoint(trained())))
    with module.open_manager(tmp_path, other_seed) as manager:
        assert_same(manager.restore_or_init().state, trained())


def test_one_item_per_root(module, tmp_path):
    state = trained()
    del state["model"].cache
    plain_orbax.save(tmp_path, 3, **{name: nnx.state(root) for name, root in state.items()})
    assert_same(module.restore(tmp_path, other_seed).state, trained())


def test_weights_are_never_forgiven(module, tmp_path):
    tree = module.to_checkpoint(trained())
    tree["params"]["model"]["base"] = tree["params"]["model"].pop("stem")
    plain_orbax.save(tmp_path, 3, state=tree)
    with pytest.raises(schemagen.MismatchError, match="model/stem/kernel") as caught:
        module.restore(tmp_path, other_seed)
    assert len(caught.value.problems) == 4


def test_a_step_of_any_integer_type_must_fit(module, tmp_path):
    tree = module.to_checkpoint(trained())
    plain_orbax.save(tmp_path, 3, state=tree | {"step": 7})
    assert module.restore(tmp_path, other_seed).state["optimizer"].step[...] == 7
    plain_orbax.save(tmp_path, 4, state=tree | {"step": np.array(2**40)})
    with pytest.raises(
        schemagen.MismatchError, match="optimizer/step: the value 1099511627776 does not fit"
    ):
        module.restore(tmp_path, other_seed)


def test_placeholders_from_a_partial_restore_count_as_absent(module):
    abstract = module.abstract_partition(other_seed)
    tree = module.to_checkpoint(trained()) | {"nnx_aux": abstract["nnx_aux"]}
    with pytest.raises(schemagen.MismatchError, match=r"(?s)not in the checkpoint.*Add\("):
        module.from_checkpoint(tree, other_seed)


def test_linen_names_split_only_where_the_target_has_a_list(module, tmp_path):
    def param(value):
        return nnx.Param(jnp.full(1, float(value)))

    tree = {
        "layers_0": jnp.full(1, 1.0),
        "layers_1": jnp.full(1, 2.0),
        "mlp": {"layers_0": jnp.full(1, 3.0)},
    }
    plain_orbax.save(tmp_path, 1, items={"params": tree})
    target = {"model": Bag(layers=nnx.List([param(0), param(0)]), mlp=Bag(layers_0=param(0)))}
    module.restore(tmp_path, target)
    assert {p: int(x[0]) for p, x in leaves(target["model"]).items()} == {
        "layers/0": 1,
        "layers/1": 2,
        "mlp/layers_0": 3,
    }


def settle(module, directory, target):
    with pytest.raises(schemagen.MismatchError, match="Can be read in two ways") as caught:
        module.restore(directory, target)
    edits = eval(
        re.search(r"edits=(\[.*\])", str(caught.value))[1], {"Drop": Drop, "Rename": Rename}
    )
    return module.restore(directory, target, edits=edits).state["model"]


def test_batch_statistics_in_both_places_are_refused_until_an_edit_settles_it(module, tmp_path):
    def stats(value):
        return {"bn": {"mean": jnp.full(2, value), "var": jnp.full(2, value)}}

    tree = {
        "params": {"params": {"w": jnp.ones(2)}, "batch_stats": stats(2.0)},
        "batch_stats": stats(3.0),
    }
    plain_orbax.save(tmp_path, 1, items=tree)
    norm = Bag(mean=nnx.BatchStat(jnp.zeros(2)), var=nnx.BatchStat(jnp.zeros(2)))
    model = settle(module, tmp_path, {"model": Bag(w=nnx.Param(jnp.zeros(2)), bn=norm)})
    assert (model.w[0], model.bn.mean[0], model.bn.var[0]) == (1, 3, 3)


def test_two_spellings_of_one_layer_are_refused(module, tmp_path):
    tree = {"layers_0": {"w": jnp.full(1, 1.0)}, "layers": {"0": {"w": jnp.full(1, 2.0)}}}
    plain_orbax.save(tmp_path, 1, items={"params": tree})
    model = settle(
        module, tmp_path, {"model": Bag(layers=nnx.List([Bag(w=nnx.Param(jnp.zeros(1)))]))}
    )
    assert model.layers[0].w[0] == 2


def test_the_maxtext_tree_keeps_the_empty_moments_of_masked_parameters(tmp_path):
    def make(seed):
        return with_optimizer(nnx.Linear(2, 2, rngs=nnx.Rngs(seed)), optimizers(0.1)["masked"])

    module, state = standard("maxtext"), nudge(make(1))
    assert (
        module.to_checkpoint(state)["opt_state"]["inner_state"][0]["mu"]["bias"]
        == optax.MaskedNode()
    )
    module.save(tmp_path, state)
    assert_same(module.restore(tmp_path, lambda: make(2)).state, state)
