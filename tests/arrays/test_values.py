"""Values and structures that plain Flax and Orbax lose or change."""

import collections
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict

import schemagen
from schemagen.plan import dtypes
from tests.support import plain_orbax
from tests.support.project import FIELDS, generate
from tests.support.states import Bag, assert_same, nudge, with_optimizer


def round_trip(module, tmp_path, make):
    """Through a function, a live target and a trainer's own manager."""
    state = make(1)
    module.save(tmp_path / "ours", state, step=1)
    plain_orbax.save(tmp_path / "own", 1, state=module.to_checkpoint(state))
    abstract = module.abstract_partition(lambda: make(2))
    tree = plain_orbax.restore(tmp_path / "own", 1, state=abstract).state
    results = [
        module.restore(tmp_path / "ours", lambda: make(2)).state,
        module.restore(tmp_path / "ours", make(2)).state,
        module.restore(tmp_path / "own", lambda: make(2)).state,
        module.from_checkpoint(tree, lambda: make(2)),
    ]
    for result in results:
        assert_same(result, state)
    return results[0]["model"]


def test_twelve_layers_each_get_their_own_weights(any_layout, tmp_path):
    def make(seed):
        layers = [Bag(w=nnx.Param(jnp.full(2, 100.0 * seed + i))) for i in range(12)]
        return {"model": Bag(layers=nnx.List(layers))}

    model = round_trip(any_layout, tmp_path, make)
    assert [int(layer.w[0]) for layer in model.layers] == list(range(100, 112))


def test_every_dtype_and_key_type(any_layout, tmp_path):
    on_device = [name for name in dtypes.BITS if "64" not in name and name != "complex128"]
    names = [name for name in on_device if not name.startswith("float6")] + ["complex64"]

    def make(seed):
        pattern = np.array([seed % 2, 1, 1, 1 - seed % 2], np.float32)
        arrays = {
            f"a_{name}": nnx.Variable(jnp.asarray(pattern.astype(jnp.dtype(name))))
            for name in names
        }
        for impl in ("threefry2x32", "rbg", "unsafe_rbg"):
            key = jax.random.key(seed, impl=impl)
            arrays |= {impl: nnx.Variable(key), f"{impl}s": nnx.Variable(jax.random.split(key, 3))}
        return {
            "model": Bag(negative=nnx.Variable(jnp.asarray(np.array([-seed], jnp.int4))), **arrays)
        }

    round_trip(any_layout, tmp_path, make)


def test_host_values_keep_their_width_and_kind(any_layout, tmp_path):
    def make(seed):
        model = Bag(
            tokens=nnx.Variable(np.array(5_000_000_000 * seed)),
            scalar=nnx.Variable(np.float32(seed)),
            precise=np.full(2, seed + 2.0**-40),
            number=nnx.Variable(2**40 + seed),
            rate=nnx.data(0.1 * seed),
            flag=nnx.Variable(seed == 1),
        )
        return {"model": model}

    model = round_trip(any_layout, tmp_path, make)
    assert model.tokens.get_value() == 5_000_000_000
    assert (type(model.number.get_value()), model.rate, model.flag.get_value()) == (int, 0.1, True)


def test_a_python_number_that_jit_made_an_array_of(module, tmp_path):
    def make():
        return {"model": Bag(n=nnx.Variable(0))}

    state = make()
    nnx.jit(lambda model: model.n.set_value(model.n.get_value() + 5))(state["model"])
    module.save(tmp_path, state, step=1)
    assert_same(module.restore(tmp_path, make).state, state)


def test_odd_structures(any_layout, tmp_path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = Bag(
            bare=jnp.full(2, seed),
            marked=nnx.data((jnp.full(1, seed), [jnp.full(3, seed)])),
            many=nnx.Variable({"a": jnp.full(2, seed), "b": None, "c": (jnp.full(1, seed),)}),
            nothing=nnx.Variable(None),
            empty=nnx.Param(jnp.zeros((0, 3))),
            spectral=nnx.SpectralNorm(nnx.Linear(2, 2, rngs=rngs), rngs=rngs),
            names=nnx.Dict(
                {key: nnx.Param(jnp.full(1, seed + 0.5)) for key in ("a/b", "0", "é %2F", "x.y")}
            ),
            floats=nnx.Variable(
                jnp.asarray(np.array([-0.0, 1e-45 * seed, np.nan, np.inf], np.float32))
            ),
        )
        return {"model": model}

    assert round_trip(any_layout, tmp_path, make).bare.tolist() == [1, 1]


def test_a_weak_type_survives(module, tmp_path):
    def make(seed):
        return {"model": Bag(scale=nnx.Variable(jnp.array(seed + 0.5)))}

    scale = round_trip(module, tmp_path, make).scale[...]
    assert (scale * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize("layout", ["native", "maxtext", "linen"])
def test_modules_named_dropout_or_rngs_and_a_third_root(layout, tmp_path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = Bag(dropout=nnx.Linear(2, 2, rngs=rngs), rngs=nnx.Linear(2, 2, rngs=rngs))
        return nudge(with_optimizer(model)) | {"ema": nnx.Linear(2, 2, rngs=rngs)}

    module = generate(FIELDS + 'ema: Params = Params(under="ema")', f"layout={layout!r}")
    round_trip(module, tmp_path, make)


def test_variable_hooks_run_neither_on_save_nor_on_restore(module, tmp_path):
    class Doubled(nnx.Variable):
        def get_value(self, **kwargs):
            return 2 * super().get_value(**kwargs)

    def make(seed):
        return {"model": Bag(x=Doubled(jnp.full(1, seed)))}

    assert round_trip(module, tmp_path, make).x.get_raw_value().tolist() == [1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            lambda: nnx.Dict({"a.b": nnx.Param(jnp.ones(1)), "a": Bag(b=nnx.Param(jnp.zeros(1)))}),
            "model/a/b and model/a.b would both be stored",
        ),
        (lambda: Bag(name=nnx.Variable("text")), r"model/name holds a value \(str\)"),
        (lambda: Bag(r=nnx.Variable(jnp.ones(1), ref=True)), "model/r holds a value"),
        (lambda: Bag(n=nnx.Variable(2**70)), "model/n holds a value"),
        (
            lambda: nnx.eval_shape(lambda: nnx.Linear(1, 1, rngs=nnx.Rngs(0))),
            "model/kernel is abstract",
        ),
        (lambda: Bag(), "no array to save"),
    ],
)
def test_what_cannot_be_stored_is_refused_at_save(module, tmp_path, model, message):
    with pytest.raises(schemagen.StateError, match=message):
        module.save(tmp_path / "run", {"model": model()}, step=1)
    assert not (tmp_path / "run").exists()


def number(value):
    return {"model": Bag(n=nnx.Variable(value))}


def test_a_python_number_meets_an_array_without_loss(module, tmp_path):
    module.save(tmp_path, number(np.uint64(5_000_000_004)), step=1)
    assert module.restore(tmp_path, number(0)).state["model"].n.get_value() == 5_000_000_004
    module.save(tmp_path, number(1.001), step=2)
    with pytest.raises(schemagen.MismatchError, match="stored float"):
        module.restore(tmp_path, number(jnp.zeros((), jnp.bfloat16)))
    with module.open_manager(tmp_path, number(jnp.zeros((), jnp.int32))) as manager:
        assert manager.save(number(5), step=3)
        with pytest.raises(schemagen.MismatchError, match="does not fit int32"):
            manager.save(number(5_000_000_000), step=4)


@pytest.mark.parametrize(
    "mapping", [dict, collections.UserDict, FrozenDict, types.MappingProxyType]
)
def test_any_mapping_is_a_state(tmp_path, mapping):
    module = generate("all: Aux = Aux()")
    module.save(tmp_path, mapping(number(7) | {"ema": jnp.full(2, 7.0)}), step=1)
    state = module.restore(tmp_path, mapping(number(0) | {"ema": jnp.zeros(2)})).state
    assert (state["model"].n.get_value(), state["ema"].tolist()) == (7, [7, 7])
