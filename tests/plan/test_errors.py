"""Bad input gets one clear error, and nothing is touched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import schemagen
from schemagen import runtime
from tests.support import plain_orbax
from tests.support.project import FIELDS, generate
from tests.support.states import Bag, assert_same, files, leaves, other_seed, trained


def test_an_unrouted_leaf_is_named_with_the_line_that_mends_it(module, tmp_path):
    state = trained() | {"ema": Bag(w=nnx.Param(jnp.ones(2)))}
    with pytest.raises(schemagen.RoutingError, match=r"ema/w \(nnx.Param\) matches no") as caught:
        module.save(tmp_path, state)
    assert files(tmp_path) == {}
    mended = generate(FIELDS + str(caught.value).splitlines()[-1].strip())
    assert list(leaves(mended.partition(state).ema)) == ["ema/w"]


def test_a_tie_names_the_candidates_and_the_line_that_settles_it():
    fields = 'weights: Params = Params("nnx.Param")\nrest: Aux = Aux(under="model")\n'
    state = {"model": Bag(w=nnx.Param(jnp.ones(2)))}
    with pytest.raises(
        schemagen.RoutingError, match=r"model/w.* between rest .* and weights"
    ) as caught:
        generate(fields).to_checkpoint(state)
    mended = generate(fields + str(caught.value).splitlines()[-1].strip())
    assert list(leaves(mended.partition(state).model)) == ["model/w"]


def test_a_type_with_two_selected_bases_is_a_tie(module):
    class Both(nnx.Param, nnx.Cache):
        pass

    with pytest.raises(schemagen.RoutingError, match="ambiguous"):
        module.partition({"model": Bag(x=Both(jnp.ones(1)))})


@pytest.mark.parametrize("foreign", [False, True])
def test_every_mismatch_is_named_and_the_live_target_untouched(module, tmp_path, foreign):
    def make(shape=2, dtype=jnp.float32, impl="rbg", fill=1.001):
        model = Bag(
            fine=nnx.Param(jnp.full(2, fill)),
            wider=nnx.Param(jnp.full(shape, fill)),
            half=nnx.Param(jnp.full(2, fill, dtype)),
            key=nnx.Variable(jax.random.key(0, impl=impl)),
        )
        return {"model": model}

    if foreign:
        plain_orbax.save(tmp_path, 1, state=nnx.state(make()))
    else:
        module.save(tmp_path, make(), step=1)
    target = make(3, jnp.bfloat16, "unsafe_rbg", 5.0)
    with pytest.raises(schemagen.MismatchError, match=r'Cast."model/half", "bfloat16"') as caught:
        module.restore(tmp_path, target)
    assert sorted(caught.value.problems) == [
        "model/half: stored float32[2], wanted bfloat16[2]",
        "model/key: stored key<rbg>[], wanted key<urbg>[]",
        "model/wider: stored float32[2], wanted float32[3]",
    ]
    assert all(problem in str(caught.value) for problem in caught.value.problems)
    assert_same(target, make(3, jnp.bfloat16, "unsafe_rbg", 5.0))


def test_hundreds_of_problems_are_cut_to_a_screen(module, tmp_path):
    def make(size):
        return {"model": nnx.List([nnx.Param(jnp.ones(size)) for _ in range(200)])}

    module.save(tmp_path, make(1), step=1)
    with pytest.raises(schemagen.MismatchError, match="and 170 more") as caught:
        module.restore(tmp_path, make(2))
    assert len(str(caught.value).splitlines()) < 40
    assert len(caught.value.problems) == 200


def test_with_our_manifest_aux_is_as_strict_as_the_rest(module, tmp_path):
    module.save(tmp_path, trained())
    target = other_seed()
    del target["model"].seen
    target["model"].late = nnx.BatchStat(jnp.ones(3))
    with pytest.raises(schemagen.MismatchError, match=r'(?s)Drop\("model/seen.*Add\("model/late'):
        module.restore(tmp_path, target)


def test_a_missing_or_empty_directory(module, tmp_path):
    with pytest.raises(schemagen.CheckpointNotFoundError, match="it does not exist"):
        module.restore(tmp_path / "typo", other_seed)
    with pytest.raises(schemagen.CheckpointNotFoundError, match="it is empty"):
        module.restore(tmp_path, other_seed)
    assert files(tmp_path) == {}
    module.save(tmp_path, trained())
    with pytest.raises(schemagen.CheckpointNotFoundError, match="no step 4; its latest are 3"):
        module.restore(tmp_path, other_seed, step=4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, d: m.save(d, trained(), step=-1), "integer from 0 up"),
        (lambda m, d: m.save(d, trained(), step=1.5), "integer from 0 up"),
        (lambda m, d: m.save(d, {"model": trained()["model"]}), "pass `step=`"),
        (lambda m, d: m.save(d, object()), "not a object"),
        (lambda m, d: m.save(d, trained() | {"epoch": 3}), r"epoch \(array\) matches no"),
        (
            lambda m, d: m.save(d, trained() | {"meta": {"n": [np.int64(3)]}}),
            r"meta/n/0 \(array\) matches no",
        ),
        (lambda m, d: m.save(d, trained() | {0: Bag()}), "Flax cannot flatten"),
        (lambda m, d: m.save(None, trained()), "A directory is a path"),
        (lambda m, d: m.save(d / "3", trained(6)), "is one checkpoint"),
        (lambda m, d: m.restore(d, other_seed, only=["parms"]), "did you mean 'params'"),
        (lambda m, d: m.restore(d, other_seed, edits=["model/x"]), "list of Rename"),
        (lambda m, d: m.restore(d, other_seed, base=d), "has none"),
        (lambda m, d: m.restore(d, other_seed, mesh=4), "must be a jax.sharding.Mesh"),
        (lambda m, d: m.restore(d, lambda: 1 / 0), "raised ZeroDivisionError"),
        (lambda m, d: m.open_manager(d, other_seed, every=0), "`every` must be"),
        (lambda m, d: m.open_manager(d, other_seed, keep=0), "`keep` must be"),
        (lambda m, d: m.open_manager(d / "3", other_seed), "is one checkpoint"),
        (lambda m, d: runtime.require_abi(99), "Upgrade schemagen"),
    ],
)
def test_bad_arguments(module, tmp_path, call, message):
    module.save(tmp_path, trained())
    before = files(tmp_path)
    with pytest.raises(schemagen.SchemagenError, match=message):
        call(module, tmp_path)
    assert files(tmp_path) == before
