"""An export loses no training, no precision and none of the original's files in silence."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import schemagen
from tests.support.published import contents, mapped, publish
from tests.support.states import files

W = np.random.default_rng(0).standard_normal((4, 4), np.float32)
PLAIN = 'Tensor("{x}.weight", "model/{x}")'


def state(**leaves):
    return {"model": {name: jnp.asarray(leaf) for name, leaf in leaves.items()}}


def test_a_skipped_copy_of_a_trained_tensor_is_named(tmp_path):
    tensors = {"wte.weight": W, "lm_head.weight": W, "other.weight": W + np.eye(4, dtype="f4")}
    source = publish(tmp_path / "in", tensors)
    embedding = 'Tensor("wte.weight", "model/wte"), Skip("other.weight"), '
    skipping = mapped(embedding + 'Skip("lm_head.weight")')
    skipping.export_weights(tmp_path / "untrained", state(wte=W), like=source, dtype="bfloat16")
    with pytest.warns(
        schemagen.SchemagenWarning, match=r":\n  lm_head.weight, which equals wte.*$"
    ):
        skipping.export_weights(tmp_path / "stale", state(wte=W + 1), like=source)

    tying = mapped(embedding + 'Tensor("lm_head.weight", "model/wte")')
    tying.export_weights(tmp_path / "tied", state(wte=W + 1), like=source)
    head = load_file(tmp_path / "tied" / "model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(head, W + 1)


def test_an_update_that_rounding_erases_is_named(tmp_path):
    module = mapped('Tensor("w", "model/w"), Lora("model/w", a="model/a", b="model/b")')
    kernel = (0.02 * W).astype(jnp.bfloat16)

    def adapted(update):
        return state(w=kernel, a=np.ones((4, 1), "f4"), b=np.full((1, 4), update, "f4"))

    with pytest.warns(schemagen.SchemagenWarning, match=r'(?s)dtype="float32".*model/w: \d+%'):
        module.export_weights(tmp_path / "rounded", adapted(1e-5))
    module.export_weights(tmp_path / "large", adapted(1e-3))
    module.export_weights(tmp_path / "untrained", adapted(0))
    module.export_weights(tmp_path / "wide", adapted(1e-5), dtype="float32")
    wide = load_file(tmp_path / "wide" / "model.safetensors")["w"]
    np.testing.assert_allclose(wide - kernel.astype("f4"), 1e-5, rtol=1e-3)


def test_the_types_of_the_source(tmp_path):
    source = publish(tmp_path / "in", {"fc.weight": W.astype(jnp.bfloat16), "router.weight": W})
    (source / "config.json").write_text('{"dtype": "bfloat16"}')
    module, wide = mapped(PLAIN), state(fc=W, router=W)
    with pytest.warns(
        schemagen.SchemagenWarning, match=r'"source".*\n  router.weight: from float32'
    ):
        module.export_weights(tmp_path / "narrow", wide, like=source, dtype="bfloat16")
    module.export_weights(tmp_path / "out", wide, like=source, dtype="source")
    assert contents(tmp_path / "out") == contents(source)
    assert (tmp_path / "out" / "config.json").read_text() == '{"dtype": "bfloat16"}'
    with pytest.raises(schemagen.UsageError, match="like="):
        module.export_weights(tmp_path / "alone", wide, dtype="source")


def test_every_file_but_weights_is_copied_or_named(tmp_path):
    source = publish(tmp_path / "in", {"fc.weight": W})
    wanted = ["config.json", "normalizer.json", "modeling_net.py", "LICENSE"]
    weights = ["pytorch_model.bin", "pytorch_model.bin.index.json", "net.gguf", "onnx/config.json"]
    for name in [*wanted, *weights, ".gitattributes", "1_Pooling/config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps({"name": name}))
    with pytest.warns(schemagen.SchemagenWarning, match=r"yourself:\n  1_Pooling/$"):
        mapped(PLAIN).export_weights(tmp_path / "out", state(fc=W), like=source)
    assert files(tmp_path / "out").keys() == {*wanted, "model.safetensors"}
    for name in wanted:
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()


def test_a_single_file_does_not_bring_the_project_around_it(tmp_path):
    source = publish(tmp_path, {"fc.weight": W}) / "model.safetensors"
    (tmp_path / "train.py").write_text("")
    (tmp_path / "tokenizer.json").write_text("{}")
    mapped(PLAIN).export_weights(tmp_path / "out", state(fc=W), like=source)
    assert files(tmp_path / "out").keys() == {"tokenizer.json", "model.safetensors"}


@pytest.fixture
def fp8(tmp_path):
    tensors = {"norm.weight": W[0].astype(jnp.bfloat16)}
    for name, code in {"fc": 448, "extra": 224}.items():
        tensors[f"{name}.weight"] = np.full((4, 4), code, jnp.float8_e4m3fn)
        tensors[f"{name}.weight_scale_inv"] = np.full((2, 2), 0.001, "f4")
    source = publish(tmp_path / "in", tensors)
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    config = {"dtype": "bfloat16", "quantization_config": settings}
    (source / "config.json").write_text(json.dumps(config))
    return source


@pytest.mark.parametrize(("dtype", "written"), [(None, "float32"), ("source", "bfloat16")])
def test_an_export_like_fp8_has_no_stale_scale(fp8, dtype, written, tmp_path):
    module, out = mapped(PLAIN + ', Skip("extra.weight")'), tmp_path / "out"
    imported = module.import_weights(fp8, state(fc=W, norm=W[1])).state
    module.export_weights(out, imported, like=fp8, dtype=dtype)
    exported = load_file(out / "model.safetensors")
    assert exported.keys() == {"fc.weight", "extra.weight", "norm.weight"}
    assert exported["fc.weight"].dtype == written
    np.testing.assert_allclose(exported["fc.weight"].astype("f4"), 0.448, rtol=4e-3)
    np.testing.assert_allclose(exported["extra.weight"].astype("f4"), 0.224, rtol=4e-3)
    assert json.loads((out / "config.json").read_text()) == {"dtype": written}


def test_scales_that_have_leaves_keep_their_config(fp8, tmp_path):
    module = mapped(PLAIN + ', Tensor("{x}.weight_scale_inv", "model/scales/{x}")')
    codes = W.astype(jnp.float8_e4m3fn)
    target = state(fc=codes, extra=codes, norm=W[1].astype(jnp.bfloat16))
    target["model"]["scales"] = {"fc": jnp.ones((2, 2)), "extra": jnp.ones((2, 2))}
    module.export_weights(tmp_path / "out", module.import_weights(fp8, target).state, like=fp8)
    assert contents(tmp_path / "out") == contents(fp8)
    assert (tmp_path / "out" / "config.json").read_text() == (fp8 / "config.json").read_text()


def test_an_export_is_not_half_quantised(fp8, tmp_path):
    module = mapped(PLAIN + ', Tensor("fc.weight_scale_inv", "model/scales/fc")')
    half = state(fc=W.astype(jnp.float8_e4m3fn), extra=W, norm=W[1])
    half["model"]["scales"] = {"fc": jnp.ones((2, 2))}
    with pytest.raises(schemagen.UsageError, match=r"multiply out extra\.weight but keep"):
        module.export_weights(tmp_path / "out", half, like=fp8)
