"""Save, restore and the abstract tree cannot diverge, whatever the schema and the state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import schemagen
from tests.support.project import generate
from tests.support.states import (
    ADAMW,
    Bag,
    assert_same,
    assert_same_arrays,
    leaves,
    nudge,
    with_optimizer,
)

TYPES = ["Param", "LoRAParam", "BatchStat", "Cache", "Variable"]
NAMES = st.sampled_from(["a", "b", "dropout", "rngs", "value", "params", "mu", "layers_0"])
ARRAYS = st.tuples(
    st.sampled_from(TYPES),
    st.sampled_from([(), (2,), (2, 3), (0,)]),
    st.sampled_from(["float32", "bfloat16", "int32", "key", "host"]),
)
TREES = st.recursive(
    ARRAYS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3) | st.dictionaries(NAMES, inner, min_size=1)
    ),
    max_leaves=8,
)
SELECTORS = st.tuples(
    st.sampled_from(["Params", "Aux", "Ephemeral"]),
    st.sampled_from([None, *TYPES]),
    st.sampled_from(["model/a", "model/*/a", "model/b", "model/a/0", "model", "ema", "*"]),
)
FIXED = [
    'params: Params = Params("nnx.Param", under="model")',
    'opt_state: OptState = OptState("nnx.OptState", under="optimizer/opt_state")',
    'step: Step = Step("nnx.OptState", under="optimizer/step")',
    'nnx_aux: Aux = Aux(under=["model", "ema"])',
]
OPTIMIZERS = [optax.sgd(0.1), optax.adam(0.1), ADAMW]


def build(node, rng):
    if isinstance(node, list):
        return nnx.List([build(item, rng) for item in node])
    if isinstance(node, dict):
        return Bag(**{name: build(item, rng) for name, item in node.items()})
    kind, shape, dtype = node
    numbers = rng.integers(1, 100, shape)
    if "Param" in kind and "float" not in dtype:
        dtype = "float32"
    if dtype == "key":
        data = np.stack([numbers, numbers], -1).astype(np.uint32)
        return getattr(nnx, kind)(jax.random.wrap_key_data(data))
    return getattr(nnx, kind)(
        np.asarray(numbers << 40) if dtype == "host" else jnp.asarray(numbers, dtype)
    )


@pytest.mark.slow
@pytest.mark.floors
@settings(max_examples=60)
@given(
    model=st.dictionaries(NAMES, TREES, min_size=1, max_size=3),
    selectors=st.lists(SELECTORS, max_size=3),
    layout=st.sampled_from(["native", "maxtext", "linen"]),
    tx=st.sampled_from(OPTIMIZERS),
    shuffle=st.randoms(use_true_random=False),
)
def test_the_functions_agree(model, selectors, layout, tx, shuffle):
    def make(seed):
        rng = np.random.default_rng(seed)
        return with_optimizer(build(model, rng), tx) | {"ema": build(model, rng)}

    fields = FIXED + [
        f"c{i}: {role} = {role}({repr('nnx.' + kind) + ', ' if kind else ''}under={under!r})"
        for i, (role, kind, under) in enumerate(selectors)
    ]
    module = generate("\n".join(fields), f"layout={layout!r}")
    reordered = generate("\n".join(shuffle.sample(fields, len(fields))), f"layout={layout!r}")
    state = make(1)
    try:
        parts = module.partition(state)
    except schemagen.RoutingError as error:
        with pytest.raises(schemagen.RoutingError) as caught:
            reordered.partition(state)
        assert caught.value.problems == error.problems
        return
    nudge(state, 1)

    assert_same(module.merge(parts), state, without=())
    assert sum(len(leaves(part)) for part in vars(parts).values()) == len(leaves(state))
    again = vars(reordered.partition(state))
    assert {n: list(leaves(p)) for n, p in vars(parts).items()} == {
        n: list(leaves(again[n])) for n in again
    }

    tree = module.to_checkpoint(state)
    for other in (
        module.abstract_partition(lambda: make(2)),
        reordered.abstract_partition(make(2)),
    ):
        assert jax.tree.structure(other) == jax.tree.structure(tree)
        forms = [[(x.shape, x.dtype) for x in jax.tree.leaves(each)] for each in (other, tree)]
        assert forms[0] == forms[1]

    ephemeral = [f"c{i}" for i, (role, _, _) in enumerate(selectors) if role == "Ephemeral"]
    initial = leaves(make(2))
    expected = leaves(state) | {p: initial[p] for n in ephemeral for p in leaves(getattr(parts, n))}
    assert_same_arrays(leaves(reordered.from_checkpoint(tree, lambda: make(2))), expected)
