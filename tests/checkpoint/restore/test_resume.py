"""A resume loses nothing, for every kind of state and target."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import schemagen
from examples import gan as gan_example
from examples import train as example
from generated import gan, pretrain
from schemagen.testing import assert_resumes
from tests.support import plain_orbax
from tests.support.project import FIELDS, generate, standard
from tests.support.states import (
    Bag,
    Net,
    assert_same,
    assert_same_arrays,
    bits,
    leaves,
    make_state,
    other_seed,
    train,
    train_step,
    trained,
    tree_leaves,
    with_optimizer,
)


def test_the_next_steps_equal_an_uninterrupted_run(any_layout, tmp_path):
    any_layout.save(tmp_path, trained(3))
    restored = any_layout.restore(tmp_path, other_seed)
    assert (restored.step, restored.path, restored.report) == (
        3,
        tmp_path / "3",
        schemagen.Report(),
    )
    assert_same(restored.state, trained(3))
    assert_same(train(restored.state, 3, 6), trained(6), without=())


def test_caches_are_not_on_disk_and_come_back_initial(module, tmp_path):
    state = trained()
    assert not np.any(state["model"].cache[...] == 7)
    state["model"].probe = nnx.Intermediate((jnp.ones(2), jnp.ones(3)))
    module.save(tmp_path, state)
    on_disk = tree_leaves(plain_orbax.read_tree(tmp_path / "3" / "state"))
    assert "nnx_aux/model/seen" in on_disk
    assert not [path for path in on_disk if "cache" in path or "probe" in path]
    model = module.restore(tmp_path, other_seed).state["model"]
    assert model.cache[...].tolist() == [7] * 8
    assert not hasattr(model, "probe")


def test_a_checkpoint_without_aux_gives_initial_values_one_warning_and_a_report(tmp_path):
    module = standard("maxtext")
    tree = module.to_checkpoint(trained())
    aux = sorted(tree_leaves(tree.pop("nnx_aux")))
    plain_orbax.save(tmp_path, 3, items=tree)
    with pytest.warns(schemagen.SchemagenWarning, match="nnx_aux") as caught:
        restored = module.restore(tmp_path, other_seed)
    assert [warning.filename for warning in caught] == [__file__]
    assert sorted(restored.report.initialized) == aux
    expected = leaves(trained()) | {path: leaves(other_seed())[path] for path in aux}
    assert_same_arrays(leaves(restored.state), expected, ["model/cache"])


def test_a_live_target_is_updated_in_place(module, tmp_path):
    module.save(tmp_path, trained())
    target = other_seed()
    kernel = target["model"].stem.kernel
    assert module.restore(tmp_path, target).state is target
    assert target["model"].stem.kernel is kernel
    assert_same(target, trained())


def test_a_module_is_a_state(module, tmp_path):
    module.save(tmp_path, Bag(**trained()))
    restored = module.restore(tmp_path, lambda: Bag(**other_seed())).state
    assert isinstance(restored, Bag)
    assert_same(restored, trained())


def test_a_state_target_gives_a_new_state(module, tmp_path):
    module.save(tmp_path, nnx.state(trained()))
    target = nnx.state(other_seed())
    restored = module.restore(tmp_path, target).state
    assert isinstance(restored, nnx.State)
    assert_same(restored, trained())
    assert_same(target, other_seed())


def test_an_abstract_target_works_unless_it_would_leave_a_placeholder(module, tmp_path):
    module.save(tmp_path, trained())
    abstract = nnx.state(nnx.eval_shape(other_seed))
    with pytest.raises(schemagen.StateError, match=r"(?s)Pass a function.*model/cache"):
        module.restore(tmp_path, abstract)
    del abstract["model"]["cache"]
    assert_same(module.restore(tmp_path, abstract).state, trained())


def test_a_function_never_initialises_what_is_loaded(module, tmp_path):
    computed = []

    def recorded(name):
        def compute():
            computed.append(name)
            return np.ones(2, np.float32)

        return jax.pure_callback(compute, jax.ShapeDtypeStruct((2,), jnp.float32))

    def factory():
        return {"model": Bag(w=nnx.Param(recorded("w")), cache=nnx.Cache(recorded("cache")))}

    module.save(tmp_path, {"model": Bag(w=nnx.Param(jnp.arange(2.0)))}, step=1)
    model = module.restore(tmp_path, factory).state["model"]
    assert (model.w[...].tolist(), model.cache[...].tolist()) == ([0, 1], [1, 1])
    assert computed == ["cache"]


def test_abstract_partition_of_70_billion_parameters_allocates_nothing(module):
    def factory():
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(50_000, 50_000, use_bias=False, rngs=rngs) for _ in range(28)]
        return with_optimizer(Bag(layers=nnx.List(layers)))

    before = sum(array.nbytes for array in jax.live_arrays())
    tree = module.abstract_partition(factory)
    assert sum(leaf.size for leaf in jax.tree.leaves(tree["params"])) == 70_000_000_000
    assert sum(array.nbytes for array in jax.live_arrays()) - before < 1024


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: float(state["model"].stem.kernel[0, 0]),
        lambda state: setattr(state["model"], "scale", (lambda s: lambda x: s * x)(jnp.ones(()))),
    ],
    ids=["needs a value", "array in a closure"],
)
def test_a_function_that_cannot_be_traced_is_called(module, tmp_path, spoil):
    def factory():
        state = other_seed()
        spoil(state)
        return state

    module.save(tmp_path, trained())
    with pytest.warns(schemagen.SchemagenWarning, match="cannot be traced"):
        assert_same(module.restore(tmp_path, factory).state, trained())


def test_a_run_a_step_and_an_item_all_restore(any_layout, tmp_path):
    any_layout.save(tmp_path, trained(1))
    any_layout.save(tmp_path, trained(3))
    item = next(path for path in (tmp_path / "1").iterdir() if path.name in ("state", "items"))
    for directory, step in ((tmp_path, 1), (tmp_path / "1", None), (item, None)):
        assert_same(any_layout.restore(directory, other_seed, step=step).state, trained(1))


def test_a_change_of_layout_or_collection_strands_nothing(any_layout, tmp_path):
    any_layout.save(tmp_path, trained())
    moved = generate(FIELDS + 'stats: Params = Params("nnx.BatchStat", under="model")')
    assert_same(moved.restore(tmp_path, other_seed).state, trained())


def test_relative_paths_spaces_and_other_scripts(module, project):
    module.save("mes résultats/実験 1", trained())
    assert_same(module.restore("./mes résultats/実験 1", other_seed).state, trained())


def test_plain_orbax_opens_our_checkpoints(any_layout, tmp_path):
    any_layout.save(tmp_path, trained())
    abstract, expected = (
        any_layout.abstract_partition(other_seed),
        any_layout.to_checkpoint(trained()),
    )
    items = {"state" if (tmp_path / "3/state").exists() else "items": abstract}
    if (tmp_path / "3/nnx_aux").exists():
        items["nnx_aux"] = abstract.pop("nnx_aux")
    restored = dict(plain_orbax.restore(tmp_path, 3, **items))
    tree = restored.pop(next(iter(items))) | restored
    assert_same_arrays(tree_leaves(tree), tree_leaves(expected))


def test_a_trainer_may_keep_its_own_manager(any_layout, tmp_path):
    plain_orbax.save(tmp_path, 3, state=any_layout.to_checkpoint(trained()))
    tree = plain_orbax.restore(tmp_path, 3, state=any_layout.abstract_partition(other_seed)).state
    assert_same(any_layout.from_checkpoint(tree, other_seed), trained())
    assert_same(any_layout.restore(tmp_path, other_seed).state, trained())


def test_filters_train_exactly_what_a_collection_saves():
    module = generate(FIELDS + 'head: Params = Params("nnx.Param", under="model/layers/1")')
    model = Net(nnx.Rngs(0))
    state = train(with_optimizer(model, optax.sgd(0.1), module.filters.head), 0, 1)
    before, after = bits(leaves(Net(nnx.Rngs(0)))), bits(leaves(nnx.state(model, nnx.Param)))
    assert [path for path in after if after[path] != before[path]] == [
        "layers/1/bias",
        "layers/1/kernel",
    ]
    _, params, aux, _ = nnx.split(model, module.filters.params, module.filters.nnx_aux, ...)
    parts = module.partition(state)
    assert_same(params, parts.params["model"])
    assert_same(aux, parts.nnx_aux["model"])
    assert_same(nnx.state(state, module.filters.step.at("")), parts.step)


@pytest.mark.slow
def test_the_example_transformer_resumes_and_stays_tied(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 128, (6, 8, 17))
    assert_resumes(pretrain, example.make_state, lambda s, i: example.train_step(s, tokens[i]))
    pretrain.save(tmp_path, example.make_state(1))
    model = pretrain.restore(tmp_path, example.make_state).state["model"]
    assert model.head.table is model.embed.embedding
    assert model(tokens[0, :1, :1], decode=True).shape == (1, 1, 128)


@pytest.mark.slow
def test_the_example_gan_resumes(tmp_path):
    state = gan_example.make_state()
    gan_example.train_step(state)
    gan.save(tmp_path, state)
    restored = gan.restore(tmp_path, lambda: gan_example.make_state(5))
    assert (restored.step, int(restored.state["disc_opt"].step[...])) == (1, 2)
    assert_same(restored.state, state)
    assert_resumes(gan, gan_example.make_state, gan_example.train_step)


@pytest.mark.parametrize("lost", ["nnx.BatchStat", "nnx.RngState"])
def test_assert_resumes_notices_state_that_training_depends_on(lost):
    def step(state, number):
        train_step(state, number)
        state["model"].stem.bias[...] += state["model"].norm.mean[...]

    lossy = generate(FIELDS + f'lost: Ephemeral = Ephemeral("{lost}", under="model")')
    with pytest.raises(AssertionError, match="model/stem/bias"):
        assert_resumes(lossy, make_state, step)


def test_assert_resumes_refuses_a_step_that_trains_nothing(module):
    with pytest.raises(AssertionError, match="changed no saved leaf"):
        assert_resumes(module, make_state, lambda state: None)
