"""Published weights on their way in."""

import json
import pickle
import re
import sys

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import schemagen
from tests.support.project import generate
from tests.support.published import (
    ENTRIES,
    FIELDS,
    by_hand,
    contents,
    mapped,
    publish,
    state,
    tensors,
)
from tests.support.states import assert_same_arrays, tree_leaves

ONE = 'params: Params = Params(under="model")\n'


def same(actual, expected):
    assert_same_arrays(tree_leaves(actual), tree_leaves(expected))


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]
)
@pytest.mark.parametrize("shards", [1, 3])
def test_in_and_out_again(tmp_path, dtype, shards):
    source = publish(tmp_path / "in", tensors(1, dtype), shards)
    restored = mapped().import_weights(source, abstract(state(2, dtype)))
    same(restored.state, by_hand(tensors(1, dtype)))
    assert (restored.step, restored.report) == (0, schemagen.Report())
    mapped().export_weights(tmp_path / "out", restored.state, like=source)
    assert contents(tmp_path / "out") == contents(source)


@pytest.mark.four_devices
def test_each_device_gets_its_part(tmp_path):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    specs = {4: P(None, "a", None, "b"), 3: P("a", None, "b"), 2: P("a"), 1: P("b")}
    target = jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, specs[x.ndim])), state(2))
    shardings = jax.tree.map(lambda x: x.sharding, target)
    source = publish(tmp_path / "in", tensors(1))
    restored = mapped().import_weights(source / "model.safetensors", target).state
    same(restored, by_hand(tensors(1)))
    assert jax.tree.map(lambda x: x.sharding, restored) == shardings
    with jax.set_mesh(mesh):
        mapped().export_weights(tmp_path / "out", restored, like=source)
    assert contents(tmp_path / "out") == contents(source)


@settings(max_examples=25)
@given(st.data())
@pytest.mark.four_devices
def test_any_pattern_means_what_it_does_to_einops(tmp_path_factory, data):
    def side(axes):
        order = data.draw(st.permutations(axes))
        cuts = sorted(data.draw(st.lists(st.integers(0, len(axes)), max_size=3)))
        return " ".join(
            f"({' '.join(order[a:b])})" for a, b in zip([0, *cuts], [*cuts, None], strict=True)
        )

    sizes = {axis: data.draw(st.integers(1, 4)) for axis in "abcl"}
    left, right = side(list("abc")), side(list("abcl"))
    values = np.arange(np.prod([*sizes.values()]), dtype=np.float32)
    stack = einops.rearrange(values, f"(l a b c) -> l {left}", **sizes)
    expected = einops.rearrange(stack, f"l {left} -> {right}", **sizes)
    spec = [None] * expected.ndim
    if even := [n for n, size in enumerate(expected.shape) if size % 2 == 0]:
        spec[data.draw(st.sampled_from(even))] = "x"
    sharding = NamedSharding(Mesh(jax.devices()[:2], ("x",)), P(*spec))
    target = {"model": jax.ShapeDtypeStruct(expected.shape, np.float32, sharding=sharding)}
    module = mapped(f'Tensor("t.{{l}}", "model", "{left} -> {right}", **{sizes})', ONE)
    root = tmp_path_factory.mktemp("pattern")
    source = publish(root / "in", {f"t.{n}": x.copy() for n, x in enumerate(stack)})
    restored = module.import_weights(source, target).state
    same(restored, {"model": expected})
    module.export_weights(root / "out", restored)
    assert contents(root / "out") == contents(source)


def test_splits_within_groups_and_by_number(tmp_path):
    entries = 'Tensor("qkv", "model/{p}", "(g p h) -> (g h)", p=["q", "k"], g=2), Tensor("experts", "model/e/{n}", "n ... -> ..."), Tensor("s", "model/s")'
    files = {
        "qkv": np.arange(6.0, dtype="f4"),
        "experts": np.arange(11, dtype="i4"),
        "s": np.array(True),
    }
    expected = {
        "model": {
            "q": np.float32([0, 1, 3, 4]),
            "k": np.float32([2, 5]),
            "e": [*np.arange(11, dtype="i4")],
            "s": np.array(True),
        }
    }
    restored = mapped(entries, ONE).import_weights(
        publish(tmp_path / "in", files), abstract(expected)
    )
    same(restored.state, expected)
    mapped(entries, ONE).export_weights(tmp_path / "out", restored.state)
    assert contents(tmp_path / "out") == contents(tmp_path / "in")


def test_widening_is_reported_and_rounding_is_declared(tmp_path):
    half, full = (
        publish(tmp_path / "half", tensors(1, jnp.bfloat16)),
        publish(tmp_path / "full", tensors(1)),
    )
    restored = mapped().import_weights(half, state(2))
    same(restored.state, jax.tree.map(lambda x: x.astype("f4"), by_hand(tensors(1, jnp.bfloat16))))
    assert {*restored.report.cast} == tree_leaves(state(2)).keys()
    with pytest.raises(
        schemagen.MismatchError, match=re.escape('add `Cast("model/embed", "bfloat16")`')
    ):
        mapped().import_weights(full, state(2, jnp.bfloat16))
    with pytest.raises(schemagen.MismatchError, match="cannot hold every bfloat16"):
        mapped().import_weights(half, state(2, np.float16))
    rounding = mapped(ENTRIES + 'Cast("model", "bfloat16"), Cast("stats/{v}", "bfloat16")')
    same(
        rounding.import_weights(full, state(2, jnp.bfloat16)).state,
        by_hand(tensors(1, jnp.bfloat16)),
    )


def test_an_add_is_an_exception_to_a_variable(tmp_path):
    files = {k: v for k, v in tensors(1).items() if k != "h.11.qkv.weight"}
    module = mapped(ENTRIES + 'Add("model/blocks/11")')
    restored = module.import_weights(publish(tmp_path / "in", files), state(2))
    expected = by_hand(tensors(1))
    expected["model"]["blocks"][11] = by_hand(tensors(2))["model"]["blocks"][11]
    same(restored.state, expected)
    assert {*restored.report.initialized} == {f"model/blocks/11/{p}" for p in "qkv"}
    module.export_weights(
        tmp_path / "out", restored.state, like=tmp_path / "in", leave_out=["model/blocks/11"]
    )
    assert contents(tmp_path / "out") == contents(tmp_path / "in")


def test_tied_tensors_must_be_equal_or_absent(tmp_path):
    module, files = mapped(ENTRIES + 'Tensor("head.weight", "model/embed")'), tensors(1)
    for name, head in {"both": {"head.weight": files["embed.weight"].copy()}, "one": {}}.items():
        restored = module.import_weights(publish(tmp_path / name, files | head), state(2))
        same(restored.state, by_hand(files))
        module.export_weights(tmp_path / name / "out", restored.state, like=tmp_path / name)
        assert contents(tmp_path / name / "out") == contents(tmp_path / name)
    source, target = (
        publish(tmp_path / "apart", files | {"head.weight": -files["embed.weight"]}),
        state(2),
    )
    with pytest.raises(schemagen.MismatchError, match=r"embed\.weight and head\.weight differ"):
        module.import_weights(source, target)
    same(target, state(2))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (
            {"h.3.q_proj.weight": None},
            "model/query needs the tensor h.3.q_proj.weight, which the files lack",
        ),
        ({"h.12.q_proj.weight": (16, 8)}, "but the state has no place for this one"),
        (
            {"h.0.q_proj.bias": (2,), "h.1.q_proj.bias": (2,)},
            'h.0.q_proj.bias and 1 more like it: no leaf takes it; the nearest entry is Tensor("h.{l}.{p}_proj.weight"',
        ),
        ({"h.0.q_proj.bias": (2,)}, 'add `Skip("h.{l}.q_proj.bias")`'),
        ({"conv.weight": (3, 4, 2, 2)}, "needs [4, 3, 2, 2] for model/conv"),
    ],
)
def test_files_that_do_not_fit(tmp_path, change, says):
    files = tensors(1) | {name: shape and np.ones(shape, "f4") for name, shape in change.items()}
    source = publish(tmp_path, {name: x for name, x in files.items() if x is not None})
    with pytest.raises(schemagen.MismatchError, match=re.escape(says)):
        mapped().import_weights(source, state(2))


def index(**weight_map):
    return json.dumps({"weight_map": weight_map}).encode()


INDEX, LFS = (
    "model.safetensors.index.json",
    b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
)


@pytest.mark.parametrize(
    ("name", "data", "error", "says"),
    [
        ("model.safetensors", lambda whole: whole[:-1], schemagen.DamageError, "truncated"),
        ("model.safetensors", lambda whole: b"", schemagen.DamageError, "truncated"),
        ("model.safetensors", lambda whole: LFS, schemagen.DamageError, "git lfs pull"),
        ("model.safetensors", lambda whole: pickle.dumps({"a": 1}), schemagen.UsageError, "pickle"),
        ("pytorch_model.bin", lambda whole: b"PK\x03\x04", schemagen.UsageError, "pickle"),
        ("notes.txt", lambda whole: b"", schemagen.CheckpointNotFoundError, "no .safetensors"),
        (INDEX, lambda whole: index(a="gone.safetensors"), schemagen.DamageError, "is missing"),
        (
            INDEX,
            lambda whole: index(a="../model.safetensors"),
            schemagen.DamageError,
            "outside its folder",
        ),
        (
            INDEX,
            lambda whole: index(a="/model.safetensors"),
            schemagen.DamageError,
            "outside its folder",
        ),
        (INDEX, lambda whole: index(a=3), schemagen.DamageError, "no index"),
        (INDEX, lambda whole: b"[" * 100_000, schemagen.DamageError, "no index"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, name, data, error, says):
    whole = (publish(tmp_path, tensors(1)) / "model.safetensors").read_bytes()
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / name).write_bytes(data(whole))
    with pytest.raises(error, match=says):
        mapped().import_weights(tmp_path / "bad", state(2))


def test_the_hub_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(schemagen.UsageError, match=re.escape('pip install ".[hf]"')):
        mapped().import_weights("hf://org/name", state(2))


def test_choosing_a_mapping(tmp_path):
    source = publish(tmp_path, tensors(1))
    two = generate(FIELDS, f'mappings={{"hf": [{ENTRIES}], "other": []}}')
    same(two.import_weights(source, state(2), mapping="hf").state, state(1))
    for module, name, says in [
        (two, None, "several"),
        (two, "x", "no mapping 'x'"),
        (generate(FIELDS), None, "schemagen map"),
    ]:
        with pytest.raises(schemagen.UsageError, match=says):
            module.import_weights(source, state(2), mapping=name)


def test_a_warm_start_may_grow_a_leaf_or_replace_one(tmp_path):
    def target():
        grown = state(2)
        grown["model"] |= {
            "embed": jnp.full((12, 8), 7.0, "f4"),
            "conv": jnp.full((1, 1, 3, 9), 7.0, "f4"),
        }
        return grown

    edits = [
        schemagen.Resize("model/embed"),
        schemagen.Drop("model/conv"),
        schemagen.Add("model/conv"),
    ]
    start = schemagen.Base(publish(tmp_path / "in", tensors(1)), mapping="hf", edits=edits)
    with mapped().open_manager(tmp_path / "run", target) as manager:
        restored = manager.restore_or_init(init_from=start)
    expected = state(1)
    expected["model"] |= {
        "embed": target()["model"]["embed"].at[:10].set(expected["model"]["embed"]),
        "conv": target()["model"]["conv"],
    }
    same(restored.state, expected)


def test_a_resize_never_guesses_which_axis_of_a_group_grew(tmp_path):
    source = publish(tmp_path / "in", {"w": np.arange(8, dtype="f4")})
    start = schemagen.Base(source, edits=[schemagen.Resize("model")])

    def begin(keywords):
        module = mapped(f'Tensor("w", "model", "(h k) -> h k", {keywords})', ONE)
        with module.open_manager(
            tmp_path / "run", {"model": jnp.full((2, 5), -1, "f4")}
        ) as manager:
            return manager.restore_or_init(init_from=start).state["model"].tolist()

    with pytest.raises(schemagen.MismatchError, match=r"needs \[10\]"):
        begin("")
    assert begin("h=2") == [[0, 1, 2, 3, -1], [4, 5, 6, 7, -1]]
