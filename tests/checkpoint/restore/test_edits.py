"""Migrations, `edits=` and `only=`, by value."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

import schemagen
from schemagen import Add, Cast, Drop, Rename, Stack, Unstack
from schemagen.checkpoint.readers.orbax import OrbaxReader
from tests.support import plain_orbax
from tests.support.project import FIELDS, generate
from tests.support.states import (
    Bag,
    Net,
    assert_same,
    assert_same_arrays,
    bits,
    leaves,
    nudge,
    other_seed,
    to_numpy,
    trained,
    with_optimizer,
)

ADAM = optax.adam(0.1)
MOMENTS = ("optimizer/opt_state/0/mu", "optimizer/opt_state/0/nu")


def linears(seed, *names, dtype=jnp.float32):
    rngs = nnx.Rngs(seed)
    return Bag(**{name: nnx.Linear(2, 2, param_dtype=dtype, rngs=rngs) for name in names})


def state_of(*names, seed=9, dtype=jnp.float32):
    return with_optimizer(linears(seed, *names, dtype=dtype), ADAM)


def saved(module, directory, *names):
    state = nudge(state_of(*names, seed=1))
    module.save(directory, state)
    return leaves(state)


def with_moments(*paths):
    return [f"{root}/{path}" for root in ("model", *MOMENTS) for path in paths]


def renamed(arrays, **names):
    return {"/".join(names.get(key, key) for key in p.split("/")): x for p, x in arrays.items()}


def test_a_swap_of_names_carries_the_moments(any_layout, tmp_path):
    before = saved(any_layout, tmp_path, "a", "b")
    edits = [
        Rename("model/a", "model/t"),
        Rename("model/b", "model/a"),
        Rename("model/t", "model/b"),
    ]
    restored = any_layout.restore(tmp_path, lambda: state_of("a", "b"), edits=edits)
    assert_same_arrays(leaves(restored.state), renamed(before, a="b", b="a"))
    assert set(restored.report.migrated) == set(
        with_moments("a/bias", "a/kernel", "b/bias", "b/kernel")
    )


def test_wildcards_carry_over(module, tmp_path):
    def make(name, seed):
        return with_optimizer(nnx.List([linears(seed + i, name) for i in range(3)]), ADAM)

    module.save(tmp_path, state := nudge(make("mlp", 1)))
    restored = module.restore(
        tmp_path, make("ffn", 9), edits=[Rename("model/*/mlp", "model/*/ffn")]
    )
    assert_same_arrays(leaves(restored.state), renamed(leaves(state), mlp="ffn"))


def test_wrapping_the_model_and_renaming_its_root(module, tmp_path):
    before = saved(module, tmp_path, "a")
    wrapped = with_optimizer(Bag(encoder=linears(9, "a")), ADAM)
    module.restore(tmp_path, wrapped, edits=[Rename("model", "model/encoder")])
    assert_same_arrays(leaves(wrapped), renamed(before, a="encoder/a"))
    target = state_of("b")
    target["net"] = target.pop("model")
    edits = [Rename("model", "net"), Rename("net/a", "net/b")]
    generate(FIELDS.replace('"model"', '"net"')).restore(tmp_path, target, edits=edits)
    assert_same_arrays(leaves(target), renamed(before, model="net", a="b"))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            [Rename("model/haed", "model/top")],
            "matches nothing; the nearest stored path is model/head",
        ),
        ([Rename("model/head", "model/body")], "both end up at model/body/kernel"),
        ([Drop("model/haed")], "matches nothing"),
        ([Cast("model/haed", "bfloat16")], "matches nothing"),
        ([Add("model/haed")], "the nearest path of the target is model/head"),
        ([Add("model/head")], "Drop it first"),
        ([Stack("model", "model")], "matches nothing"),
        ([Unstack("optimizer/step", "x")], "has no axis of layers"),
    ],
)
def test_an_edit_that_cannot_apply_is_an_error(module, tmp_path, edits, message):
    saved(module, tmp_path, "body", "head")
    with pytest.raises(schemagen.MismatchError, match=message):
        module.restore(tmp_path, state_of("body", "head"), edits=edits)


def test_an_added_field_is_an_error_until_it_is_declared(module, tmp_path):
    before = saved(module, tmp_path, "a")
    with pytest.raises(schemagen.MismatchError, match=r'Add\("model/b"\)'):
        module.restore(tmp_path, lambda: state_of("a", "b"))
    restored = module.restore(tmp_path, lambda: state_of("a", "b"), edits=[Add("model/b")])
    assert_same_arrays(leaves(restored.state), leaves(state_of("a", "b")) | before)
    assert set(restored.report.initialized) == set(with_moments("b/bias", "b/kernel"))


def test_drop_and_add_replace_a_head(module, tmp_path):
    before, head = saved(module, tmp_path, "body", "head"), with_moments("head/bias", "head/kernel")
    edits = [Drop("model/head"), Add("model/head")]
    restored = module.restore(tmp_path, lambda: state_of("body", "head"), edits=edits)
    initial = leaves(state_of("body", "head"))
    assert_same_arrays(leaves(restored.state), before | {path: initial[path] for path in head})
    assert set(restored.report.ignored) == set(restored.report.initialized) == set(head)


@pytest.mark.parametrize("mu_dtype", [None, jnp.float32])
def test_cast_converts_what_the_target_holds_in_that_dtype(module, tmp_path, mu_dtype):
    before = saved(module, tmp_path, "a")
    target = with_optimizer(linears(9, "a", dtype=jnp.bfloat16), optax.adam(0.1, mu_dtype=mu_dtype))
    restored = module.restore(tmp_path, target, edits=[Cast("model", jnp.bfloat16)])
    after = leaves(restored.state)
    assert_same_arrays(after, {path: x.astype(after[path].dtype) for path, x in before.items()})
    assert set(restored.report.cast) == {
        path for path, x in after.items() if x.dtype == jnp.bfloat16
    }


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (70000.0, "float16"),
        (300.5, "int8"),
        (np.nan, "int32"),
        (-1, "uint8"),
        (500.0, "float8_e4m3fn"),
    ],
)
def test_a_cast_that_overflows_is_an_error(module, tmp_path, value, dtype):
    module.save(tmp_path, {"model": Bag(x=nnx.Variable(jnp.array([1, value])))}, step=1)
    target = {"model": Bag(x=nnx.Variable(jnp.zeros(2, dtype)))}
    with pytest.raises(
        schemagen.MismatchError, match=f"model/x: the value .* does not fit {dtype}"
    ):
        module.restore(tmp_path, target, edits=[Cast("model/x", dtype)])


def block(seed):
    rngs = nnx.Rngs(seed)
    return Bag(w=nnx.Param(rngs.normal((4, 6))), b=nnx.Param(rngs.normal((6,))), rng=rngs.default)


def unscanned(seed=50, count=12):
    return with_optimizer(Bag(layers=nnx.List([block(seed + i) for i in range(count)])), ADAM)


def scanned(axis, seed=50):
    layers = [block(seed + i) for i in range(12)]
    stack = jax.tree.map(lambda *x: jnp.stack(x, min(axis, x[0].ndim)), *map(nnx.state, layers))
    return with_optimizer(Bag(layers=nnx.merge(nnx.graphdef(layers[0]), stack)), ADAM)


@pytest.mark.parametrize("axis", [0, 1])
def test_stack_and_unstack(module, tmp_path, axis):
    flat, stacked = nudge(unscanned(1)), nudge(scanned(axis, 1))
    module.save(tmp_path / "flat", flat)
    module.save(tmp_path / "stacked", stacked)
    hint = rf'(?s)has scanned.*Unstack\("model/layers", "model/layers/\*", axis={axis}\)'
    with pytest.raises(schemagen.MismatchError, match=hint):
        module.restore(tmp_path / "stacked", unscanned)

    stack, unstack = (
        Stack("model/layers/*", "model/layers", axis),
        Unstack("model/layers", "model/layers", axis),
    )
    middle = module.restore(tmp_path / "flat", lambda: scanned(axis), edits=[stack]).state
    for path, array in leaves(middle).items():
        if "/layers/" in path:
            layers = [
                to_numpy(leaves(flat)[path.replace("/layers/", f"/layers/{i}/")]) for i in range(12)
            ]
            assert np.array_equal(to_numpy(array), np.stack(layers, min(axis, array.ndim - 1)))
    module.save(tmp_path / "middle", middle)
    assert_same(module.restore(tmp_path / "middle", unscanned, edits=[unstack]).state, flat)
    assert_same(module.restore(tmp_path / "flat", unscanned, edits=[stack, unstack]).state, flat)
    fewer = module.restore(
        tmp_path / "middle", unscanned(count=11), edits=[unstack, Drop("model/layers/11")]
    )
    assert bits(leaves(fewer.state)).items() < bits(leaves(flat)).items()


def test_layers_with_numbered_names(module, tmp_path):
    module.save(tmp_path, {"model": Bag(layers=nnx.Param(jnp.arange(6.0).reshape(2, 3)))}, step=1)
    target = {"model": Bag(**{f"layers_{i}": nnx.Param(jnp.zeros(2)) for i in range(3)})}
    edit = Unstack("model/layers", "model/layers_*", axis=1)
    with pytest.raises(schemagen.MismatchError) as caught:
        module.restore(tmp_path, target)
    assert repr(edit) in str(caught.value)
    assert module.restore(tmp_path, target, edits=[edit]).state["model"].layers_2[...].tolist() == [
        2,
        5,
    ]


@pytest.fixture
def reads(monkeypatch):
    """The elements read of each stored leaf, and the largest single read."""
    seen, read = {}, OrbaxReader.read

    def counting(self, wants):
        for (leaf, _), piece in zip(wants, pieces := read(self, wants), strict=True):
            seen.setdefault("/".join(leaf.path), []).append(piece.size)
        return pieces

    monkeypatch.setattr(OrbaxReader, "read", counting)
    return seen


@pytest.mark.four_devices
def test_unstack_reads_each_byte_once_straight_into_the_shards(module, tmp_path, reads):
    values = jnp.arange(3 * 8 * 2.0).reshape(3, 8, 2)
    module.save(tmp_path, {"model": nnx.Param(values)}, step=1)

    def target():
        return {
            "model": nnx.List(
                [nnx.Param(jnp.zeros((8, 2)), out_sharding=("x", None)) for _ in range(3)]
            )
        }

    options = {"mesh": Mesh(jax.devices(), ("x",)), "edits": [Unstack("model", "model/*")]}
    layers = module.restore(tmp_path, target, **options).state["model"]
    assert [layer.get_value().tolist() for layer in layers] == values.tolist()
    assert reads == {"model": [3 * 2 * 2] * 4}


def test_only_reads_those_collections(module, tmp_path, reads):
    module.save(tmp_path, trained())
    restored = module.restore(tmp_path, other_seed, only=["params"])
    params = leaves(module.partition(trained()).params)
    assert reads.keys() == params.keys()
    assert_same_arrays(leaves(restored.state), leaves(other_seed()) | params)
    assert set(restored.report.initialized) == leaves(trained()).keys() - params.keys() - {
        "model/cache"
    }


def test_only_loads_a_model_alone_and_stays_strict_about_it(module, tmp_path):
    module.save(tmp_path, trained())
    target = {"model": Net(nnx.Rngs(9))}
    module.restore(tmp_path, target, only=["params", "nnx_aux"])
    assert_same(target, {"model": trained()["model"]})
    del target["model"].stem
    with pytest.raises(schemagen.MismatchError, match="model/stem/kernel"):
        module.restore(tmp_path, target, only=["params"])


HISTORY = {
    2: '[Rename("model/a", "model/b"), Add("model/c"), Add("model/fad")]',
    3: '[Rename("model/c", "model/d"), Drop("model/fad")]',
    4: '[Rename("model/b", "model/a")]',
}


def version(number, history=HISTORY):
    migrations = ", ".join(f"{v}: {edits}" for v, edits in history.items() if v <= number)
    return generate(options=f"version={number}, migrations={{{migrations}}}")


@pytest.mark.parametrize(
    ("number", "names"), [(1, ["a"]), (2, ["b", "c", "fad"]), (3, ["b", "d"]), (4, ["a", "d"])]
)
def test_migrations_chain_from_any_version(tmp_path, number, names):
    before = renamed(saved(version(number), tmp_path, *names), b="a", c="d")
    restored = version(4).restore(tmp_path, lambda: state_of("a", "d"))
    expected = leaves(state_of("a", "d")) | {p: x for p, x in before.items() if "/fad/" not in p}
    assert_same_arrays(leaves(restored.state), expected)


@pytest.mark.parametrize("names", [["a"], ["b", "d"]])
def test_migrations_apply_to_another_writers_checkpoint_if_it_needs_them(tmp_path, names):
    plain_orbax.save(tmp_path, 2, state=nnx.state(state := nudge(state_of(*names, seed=1))))
    restored = version(3).restore(tmp_path, lambda: state_of("b", "d"))
    assert_same_arrays(
        leaves(restored.state), leaves(state_of("b", "d")) | renamed(leaves(state), a="b")
    )


def test_a_later_version_and_a_gap_are_refused_by_name(tmp_path):
    saved(version(2), tmp_path, "a")
    with pytest.raises(schemagen.VersionError, match=r"version 2 of schema 'job'.* version 1"):
        version(1).restore(tmp_path, state_of("a"))
    with pytest.raises(schemagen.SchemaError, match="no migration to version 3"):
        version(4, {2: "[]", 4: "[]"}).restore(tmp_path, state_of("a"))


TWINS = """
nets: Params = Params(under=["f", "g"])
f_opt: OptState = OptState(under="f_opt"{})
g_opt: OptState = OptState(under="g_opt"{})
"""


def twins(seed, f_names):
    f, g = (
        with_optimizer(linears(seed, *f_names), ADAM),
        with_optimizer(linears(seed + 1, "a", "b"), ADAM),
    )
    nudge(f, 1), nudge(g, 2)
    return {"f": f["model"], "g": g["model"], "f_opt": f["optimizer"], "g_opt": g["optimizer"]}


def test_moments_follow_their_own_module_among_twins(tmp_path):
    module, before = generate(TWINS.format("", "")), leaves(twins(1, "ab"))
    module.save(tmp_path, twins(1, "ab"), step=1)

    def in_f(**names):
        f = {path: x for path, x in before.items() if path.startswith("f")}
        return {path: x for path, x in before.items() if path not in f} | renamed(f, **names)

    restored = module.restore(tmp_path, twins(5, "cb"), edits=[Rename("f/a", "f/c")])
    assert_same_arrays(leaves(restored.state), in_f(a="c"))

    swap = [Rename("f/a", "f/t"), Rename("f/b", "f/a"), Rename("f/t", "f/b")]
    with pytest.raises(schemagen.MismatchError, match=r"could belong to f or to g.*of="):
        module.restore(tmp_path, twins(5, "ab"), edits=swap)
    restored = generate(TWINS.format(', of="f"', ', of="g"')).restore(
        tmp_path, twins(5, "ab"), edits=swap
    )
    assert_same_arrays(leaves(restored.state), in_f(a="b", b="a"))


def test_a_guessed_migration_never_discards_what_could_be_loaded():
    def make(seed):
        rngs = nnx.Rngs(seed)
        head = Bag(out=nnx.Linear(2, 2, rngs=rngs), drop=nnx.Dropout(0.1, rngs=rngs))
        return {"model": Bag(head=head, w=nnx.Param(jnp.ones(1)))}

    module = version(2, {2: '[Drop("model/head"), Add("model/head")]'})
    with pytest.warns(schemagen.SchemagenWarning, match="lacks 2 leaves"):
        state = module.from_checkpoint({"params": module.to_checkpoint(make(1))["params"]}, make(2))
    assert_same(state, make(1), without=["model/head/drop"])


def test_a_tree_that_fits_two_versions_is_refused():
    swap = (
        '[Rename("model/a", "model/t"), Rename("model/b", "model/a"), Rename("model/t", "model/b")]'
    )
    module, state = version(2, {2: swap}), state_of("a", "b", seed=1)
    with pytest.raises(schemagen.MismatchError, match="Can be read in two ways"):
        module.from_checkpoint(module.to_checkpoint(state), state_of("a", "b"))
