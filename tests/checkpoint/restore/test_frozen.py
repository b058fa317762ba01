"""LoRA: a frozen base, of which a step has only checksums."""

import grain
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import schemagen
from schemagen import Add, Base, Cast, Rename
from tests.support import damage, plain_orbax
from tests.support.history import save_borrowing
from tests.support.project import FIELDS, generate
from tests.support.states import (
    Bag,
    Net,
    assert_same,
    train,
    train_step,
    trained,
    tree_leaves,
    with_optimizer,
)

LORA = (
    FIELDS.replace('"nnx.Param"', '"nnx.LoRAParam"')
    + 'base: Frozen = Frozen("nnx.Param", under="model")'
)


def make_lora(seed=50):
    model = Net(rngs := nnx.Rngs(seed))
    model.stem = nnx.LoRALinear(4, 8, lora_rank=2, rngs=rngs)
    return with_optimizer(model, wrt=generate(LORA).filters.params)


def make_data():
    return iter(grain.MapDataset.range(50).shuffle(seed=0).to_iter_dataset())


@pytest.fixture(scope="module")
def lora():
    return generate(LORA)


@pytest.fixture(scope="module")
def base(module, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    module.save(directory, trained(1))
    module.save(directory, trained(3))
    return directory


def run_lora(lora, directory, base, stop):
    data = make_data()
    with lora.open_manager(directory, make_lora) as manager:
        restored = manager.restore_or_init(base=base, extras={"data": data})
        for _ in range(restored.step, stop):
            train_step(restored.state, next(data))
            manager.save(restored.state, extras={"data": data})
    return restored


def test_a_lora_resume_equals_an_uninterrupted_run(lora, base, tmp_path):
    whole = run_lora(lora, tmp_path / "whole", base, 5)
    assert "model/stem/lora/lora_a" in whole.report.initialized
    assert "model/stem/kernel" not in whole.report.initialized
    assert_same(lora.partition(whole.state).base, lora.partition(trained(3)).base)
    run_lora(lora, tmp_path / "run", base, 2)
    resumed = run_lora(lora, tmp_path / "run", base, 5)
    assert resumed.step == 2
    assert_same(resumed.state, whole.state, without=())
    on_disk = tree_leaves(plain_orbax.read_tree(tmp_path / "run/5/state"))
    assert [p for p in on_disk if p.startswith("params")] == [
        f"params/model/stem/lora/lora_{x}" for x in "ab"
    ]
    assert not [path for path in on_disk if "kernel" in path]


def test_the_wrong_base_is_refused(lora, base, tmp_path):
    state = run_lora(lora, tmp_path, base, 1).state
    target = make_lora()
    for wrong in (Base(base, step=1), None):
        with pytest.raises(
            schemagen.MismatchError, match=r"(?s)other Frozen weights.*model/stem/kernel"
        ):
            lora.restore(tmp_path, target, base=wrong, extras={"data": make_data()})
    assert_same(target, make_lora())
    nnx.update(target, lora.partition(state).base)
    assert_same(lora.restore(tmp_path, target, extras={"data": make_data()}).state, state)


def test_a_base_that_the_function_builds(lora, tmp_path):
    lora.save(tmp_path, state := train(make_lora(), 0, 2))
    assert_same(lora.restore(tmp_path, make_lora).state, state)


def test_a_base_checkpoint_into_a_lora_model(lora, base):
    with pytest.raises(schemagen.MismatchError, match=r'Add\("model/stem/lora"\)'):
        lora.restore(base, make_lora)
    for options in (
        {"only": ["base"]},
        {"only": ["base", "params"], "edits": [Add("model/stem/lora")]},
    ):
        restored = lora.restore(base, make_lora, **options)
        assert {"model/stem/lora/lora_a", "model/stem/lora/lora_b"} <= set(
            restored.report.initialized
        )
        assert_same(lora.partition(restored.state).base, lora.partition(trained(3)).base)


def test_a_base_may_need_edits_of_its_own(lora, tmp_path):
    def make():
        frozen = nnx.Param(jnp.zeros(2, jnp.bfloat16))
        return {"model": Bag(w=frozen, a=nnx.LoRAParam(jnp.ones(1)))}

    plain_orbax.save_tree(
        tmp_path / "base", {"params": {"old": jnp.full(2, 1.001), "unused": jnp.ones(1)}}
    )
    base = Base(
        tmp_path / "base", edits=[Rename("model/old", "model/w"), Cast("model", "bfloat16")]
    )
    with lora.open_manager(tmp_path / "run", make) as manager:
        with pytest.raises(schemagen.MismatchError, match=r"The base .* does not fit"):
            manager.restore_or_init(base=tmp_path / "base")
        manager.save(manager.restore_or_init(base=base).state, step=1)
        assert manager.restore(base=base).state["model"].w[...].tolist() == [1, 1]


def test_a_tree_without_a_manifest_needs_the_base(lora, base, tmp_path):
    state = run_lora(lora, tmp_path / "run", base, 1).state
    plain_orbax.save(tmp_path / "own", 1, state=lora.to_checkpoint(state))
    with pytest.raises(schemagen.MismatchError, match="pass `base=`"):
        lora.restore(tmp_path / "own", make_lora)
    assert_same(lora.restore(tmp_path / "own", make_lora, base=base).state, state)


def test_unfreezing_needs_the_values(lora, module, tmp_path):
    module.save(tmp_path / "base", state := train(make_lora(1), 0, 2))
    save_borrowing(lora, tmp_path / "run", state, tmp_path / "base")
    with pytest.raises(schemagen.MismatchError, match="only the checksums are stored"):
        module.restore(tmp_path / "run", make_lora)
    assert_same(module.restore(tmp_path / "run", lambda: make_lora(1)).state, state)


def small(weight, adapter=1.0):
    return {"model": Bag(w=nnx.Param(jnp.full(2, weight)), a=nnx.LoRAParam(jnp.full(1, adapter)))}


def test_a_base_is_used_under_only_and_under_an_add(lora, tmp_path):
    base = tmp_path / "base"
    plain_orbax.save_tree(base, {"params": {"w": jnp.full(2, 3.0)}})
    lora.save(tmp_path / "run", small(3.0, 2.0), step=1)
    migrated = generate(LORA, 'version=2, migrations={2: [Drop("model/w"), Add("model/w")]}')
    for module, options in ((lora, {"only": ["params"]}), (migrated, {})):
        restored = module.restore(tmp_path / "run", small(5.0), base=base, **options)
        assert_same(restored.state, small(3.0, 2.0))
        assert restored.report.initialized == ()
    with migrated.open_manager(tmp_path / "new", lambda: small(5.0)) as manager:
        assert_same(manager.restore_or_init(base=base).state, small(3.0))


def test_a_damaged_base_sets_no_step_aside(lora, module, tmp_path):
    module.save(tmp_path / "base", small(3.0), step=0)
    for step in (1, 2):
        save_borrowing(lora, tmp_path / "run", small(3.0), tmp_path / "base", step=step)
    (tmp_path / "base/0/state/_METADATA").unlink()
    with lora.open_manager(tmp_path / "run", small(5.0)) as manager:
        with pytest.raises(schemagen.DamageError, match="The base is damaged"):
            manager.restore_or_init(base=tmp_path / "base")
        assert manager.latest_step() == 2


def test_adapters_never_land_on_a_random_base_in_silence(lora, base, tmp_path):
    run_lora(lora, tmp_path, base, 1)
    with pytest.raises(schemagen.MismatchError, match=r"(?s)`base=`.*model/stem/kernel"):
        lora.restore(tmp_path, make_lora, only=["params"])


@pytest.mark.parametrize("only", [None, ["params"]])
def test_the_right_base_under_a_cast(lora, tmp_path, only):
    def half():
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), small(5.0))

    for name, weight in (("right", 3.001), ("wrong", 3.002)):  # Equal in bfloat16.
        plain_orbax.save_tree(tmp_path / name, {"params": {"w": jnp.full(2, weight)}})
    save_borrowing(lora, tmp_path / "run", small(3.001, 2.0), tmp_path / "right", step=1)
    options = {"only": only, "edits": [Cast("model", "bfloat16")]}
    for right in (tmp_path / "right", Base(tmp_path / "right", edits=options["edits"])):
        restored = lora.restore(tmp_path / "run", half, base=right, **options)
        assert_same(
            restored.state, jax.tree.map(lambda x: x.astype(jnp.bfloat16), small(3.001, 2.0))
        )
        assert restored.report.cast == ("model/a", "model/w")
    with pytest.raises(schemagen.MismatchError, match="other Frozen weights"):
        lora.restore(tmp_path / "run", half, base=tmp_path / "wrong", **options)


def test_keep_spares_the_step_that_holds_what_is_now_frozen(lora, module, tmp_path):
    lora.save(tmp_path, small(7.0), step=0)
    module.save(tmp_path, small(3.0), step=1)
    for step in (2, 3):
        with lora.open_manager(tmp_path, lambda: small(5.0), keep=1) as manager:
            assert_same((state := manager.restore_or_init().state), small(3.0))
            manager.save(state, step=step)
    assert damage.names(tmp_path) == ["1", "3"]
