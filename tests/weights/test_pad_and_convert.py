"""Leaves that are larger than their tensors, or that hold other values."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import schemagen
from tests.support.published import contents, mapped, publish

ONE = 'params: Params = Params(under="model")\n'
FROZEN = 'base: Frozen = Frozen(under="model")\nhead: Params = Params(under="head")\n'
W = 'Tensor("w", "model/w")'


def convert(path="model/w", to_leaf="add_one", to_tensor="subtract_one"):
    module = "tests.weights.functions"
    return f'Convert("{path}", to_leaf="{module}:{to_leaf}", to_tensor="{module}:{to_tensor}")'


def values(seed, *shape):
    """Sixteenths, to which 1 is added without rounding."""
    return (np.random.default_rng(seed).integers(-64, 64, shape) / 16).astype("f4")


def exported(module, folder, state, **options):
    module.export_weights(folder, state, **options)
    return load_file(folder / "model.safetensors")


def test_a_vocabulary_of_10_padded_to_16(tmp_path):
    module = mapped(f'{W}, Tensor("head", "model/w"), Pad("model/w", 10)', ONE)
    source = publish(tmp_path / "in", {"w": values(1, 10, 4)})
    state = module.import_weights(source, {"model": {"w": jnp.asarray(values(2, 16, 4))}}).state
    np.testing.assert_array_equal(state["model"]["w"][:10], values(1, 10, 4))
    np.testing.assert_array_equal(state["model"]["w"][10:], values(2, 16, 4)[10:])
    module.export_weights(tmp_path / "out", state, like=source)
    assert contents(tmp_path / "out") == contents(source)
    other = publish(tmp_path / "other", {"w": values(1, 11, 4)})
    with pytest.raises(schemagen.MismatchError, match=r"needs \[10, 4\]"):
        module.import_weights(other, state)


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
def test_a_norm_that_is_stored_as_w_and_held_as_one_plus_w(tmp_path, stored):
    module = mapped(f"{W}, {convert()}", ONE)
    w = np.float32([1e-9, -3e-4, 2e-3, 1e-6]).astype(stored)
    source = publish(tmp_path / "in", {"w": w})
    state = module.import_weights(source, {"model": {"w": values(2, 4)}}).state
    np.testing.assert_array_equal(state["model"]["w"], 1 + w.astype("f4"))
    back = exported(module, tmp_path / "out", state)["w"]
    np.testing.assert_array_equal(back, 1 + w.astype("f4") - 1)


def test_bfloat16_on_both_sides_needs_no_cast(tmp_path):
    module = mapped(f"{W}, {convert()}", ONE)
    target = {"model": {"w": jnp.zeros(5, jnp.bfloat16)}}
    source = publish(tmp_path / "in", {"w": values(1, 5).astype(jnp.bfloat16)})
    state = module.import_weights(source, target).state
    np.testing.assert_array_equal(state["model"]["w"].astype("f4"), values(1, 5) + 1)
    module.export_weights(tmp_path / "out", state)
    assert contents(tmp_path / "out") == contents(source)
    with pytest.raises(schemagen.MismatchError, match="if rounding is meant"):
        module.import_weights(publish(tmp_path / "wide", {"w": values(1, 5)}), target)


@pytest.mark.four_devices
def test_both_with_a_stack_a_split_and_shards(tmp_path):
    entries = f"""
        Tensor("h.{{l}}", "model/{{p}}", "(p o) i -> l i o", p=["q", "k"]),
        Pad("model/q", 3, axis=-1), Pad("model/{{p}}", 3), {convert("model/{p}", "flip", "flip")}
    """
    module = mapped(entries, ONE)
    stack = values(1, 3, 5, 6)
    source = publish(tmp_path / "in", {f"h.{n}": tensor for n, tensor in enumerate(stack)})
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    expected = {"q": values(2, 4, 6, 8), "k": values(3, 4, 6, 2)}
    target = jax.device_put(jax.tree.map(np.copy, expected), NamedSharding(mesh, P("a", None, "b")))
    state = module.import_weights(source, {"model": target}).state
    expected["q"][:3, :, :3] = np.flip(stack[:, :3].transpose(0, 2, 1))
    expected["k"][:3] = np.flip(stack[:, 3:].transpose(0, 2, 1))
    np.testing.assert_equal(jax.device_get(state["model"]), expected)
    module.export_weights(tmp_path / "out", state)
    assert contents(tmp_path / "out") == contents(source)


def test_an_adapter_is_merged_before_both_are_undone(tmp_path):
    lora = 'Lora("model/w", a="model/a", b="model/b")'
    module = mapped(f'{W}, {lora}, Pad("model", 3, axis=1), {convert("model")}', ONE)
    w, a, b = values(1, 4, 8), values(2, 4, 2), values(3, 2, 8)
    files = exported(module, tmp_path, {"model": {"w": w, "a": a, "b": b}})
    np.testing.assert_array_equal(files["w"], (w + a @ b)[:, :3] - 1)


@pytest.mark.parametrize(
    ("to_leaf", "to_tensor", "error", "says"),
    [
        ("add_one", "add_one", schemagen.MismatchError, "does not undo"),
        ("add_one", "flip", schemagen.MismatchError, "does not undo"),
        ("first_row", "flip", schemagen.MismatchError, r"returns the shape \[3\] for \[2, 3\]"),
        ("fail", "flip", schemagen.MismatchError, "model/w: .*fail raised .*no luck"),
        ("flip", "absent", schemagen.SchemaError, "cannot import .*:absent"),
    ],
)
def test_functions_that_do_not_work(tmp_path, to_leaf, to_tensor, error, says):
    module = mapped(f"{W}, {convert('model/w', to_leaf, to_tensor)}", ONE)
    with pytest.raises(error, match=says):
        module.import_weights(
            publish(tmp_path, {"w": values(1, 2, 3)}), {"model": {"w": values(2, 2, 3)}}
        )


def test_a_padded_base_resumes(tmp_path):
    module = mapped(f'{W}, Add("head"), Pad("model/w", 2), {convert()}', FROZEN)
    source = publish(tmp_path / "in", {"w": values(1, 2)})

    def target(seed):
        return {"model": {"w": jnp.full(4, 7.0)}, "head": jnp.asarray(values(seed, 3))}

    with module.open_manager(tmp_path / "run", target(2)) as manager:
        manager.save(manager.restore_or_init(base=source).state, step=1)
    state = module.restore(tmp_path / "run", target(3), base=source).state
    np.testing.assert_array_equal(state["model"]["w"], [*values(1, 2) + 1, 7, 7])
    np.testing.assert_array_equal(state["head"], values(2, 3))


def test_an_fp8_base_with_the_projects_own_functions_through_the_command(project, monkeypatch):
    project.write("own_functions.py", "def twice(w): return w * 2\ndef half(w): return w / 2\n")
    entry = 'Convert("model", "own_functions:twice", "own_functions:half")'
    project.schema(FROZEN, f'mappings={{"hf": [{W}, Add("head"), {entry}]}}')
    project.ok("build")
    module = project.load()
    codes = np.full((2, 2), 448, jnp.float8_e4m3fn)
    source = publish(project.root / "in", {"w": codes, "w_scale_inv": np.float32([[0.25]])})
    target = {"model": {"w": jnp.ones((2, 2), jnp.bfloat16)}, "head": jnp.ones(3)}
    with monkeypatch.context() as patch:
        patch.syspath_prepend(project.root)
        with module.open_manager(project.root / "started", target) as manager:
            assert (manager.restore_or_init(init_from=source).state["model"]["w"] == 224).all()
        with module.open_manager(project.root / "run", target) as manager:
            manager.save(manager.restore_or_init(base=source).state, step=1)
    del sys.modules["own_functions"]
    project.ok(
        "export",
        "run",
        "out",
        "--schema",
        "job",
        "--base",
        "in",
        "--dtype",
        "float32",
        "--leave-out",
        "head",
    )
    np.testing.assert_array_equal(load_file(project.root / "out/model.safetensors")["w"], 112)
