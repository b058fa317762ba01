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


def test_a_skipped_copy_of_a_trained_tensor_is_refused(tmp_path):
    tensors = {"wte.weight": W, "lm_head.weight": W, "other.weight": W + np.eye(4, dtype="f4")}
    source = publish(tmp_path / "in", tensors)
    embedding = 'Tensor("wte.weight", "model/wte"), Skip("other.weight"), '
    skipping = mapped(embedding + 'Skip("lm_head.weight")')
    skipping.export_weights(tmp_path / "untrained", state(wte=W), like=source, dtype="bfloat16")
    with pytest.raises(schemagen.MismatchError, match=r"skipped lm_head\.weight equals wte"):
        skipping.export_weights(tmp_path / "stale", state(wte=W + 1), like=source)
    assert not (tmp_path / "stale").exists()
    skipping.export_weights(
        tmp_path / "stale", state(wte=W + 1), like=source, leave_out=["model/wte"]
    )

    tying = mapped(embedding + 'Tensor("lm_head.weight", "model/wte")')
    tying.export_weights(tmp_path / "tied", state(wte=W + 1), like=source)
    head = load_file(tmp_path / "tied" / "model.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(head, W + 1)


def test_an_update_that_rounding_erases_is_exported_in_float32(tmp_path):
    module = mapped('Tensor("w", "model/w"), Lora("model/w", a="model/a", b="model/b")')
    kernel = (0.02 * W).astype(jnp.bfloat16)

    def adapted(update):
        return state(w=kernel, a=np.ones((4, 1), "f4"), b=np.full((1, 4), update, "f4"))

    source = publish(tmp_path / "in", {"w": kernel})
    (source / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    for update, dtype in {1e-5: "float32", 1e-3: "bfloat16", 0: "bfloat16"}.items():
        out = tmp_path / str(update)
        module.export_weights(out, adapted(update), like=source)
        merged = load_file(out / "model.safetensors")["w"]
        assert merged.dtype == json.loads((out / "config.json").read_text())["torch_dtype"] == dtype
        np.testing.assert_allclose(merged.astype("f4") - kernel.astype("f4"), update, rtol=0.15)
    with pytest.warns(schemagen.SchemagenWarning, match=r"(?s)that you named.*model/w: \d+%"):
        module.export_weights(tmp_path / "rounded", adapted(1e-5), dtype="bfloat16")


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


def test_only_what_a_loader_needs_is_copied_and_the_rest_is_named(tmp_path):
    source = publish(tmp_path / "in", {"fc.weight": W})
    wanted = dict.fromkeys(
        [
            "normalizer.json",
            "LICENSE",
            "README.md",
            "rope.py",
            "1_Pooling/config.json",
            "2_Dense/model.safetensors",
        ],
        "{}",
    )
    wanted["config.json"] = json.dumps({"auto_map": {"AutoModel": "modeling_net.Net"}})
    wanted["modeling_net.py"] = "import os\nfrom .rope import apply\n"
    wanted["modules.json"] = json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}])
    private = [
        "hf_token.txt",
        "logs/config.json",
        "secrets.env",
        "train.jsonl",
        "train.py",
        "wandb_config.json",
    ]
    unnamed = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "net.gguf",
        "onnx/config.json",
        ".env",
        "1_Pooling/key.txt",
    ]
    for name, text in (wanted | dict.fromkeys(private + unnamed, "private")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    with pytest.warns(schemagen.SchemagenWarning) as caught:
        mapped(PLAIN).export_weights(tmp_path / "out", state(fc=W), like=source)
    assert str(caught[0].message).split("\n  ")[1:] == [
        name.removesuffix("config.json") if "/" in name else name for name in private
    ]
    assert files(tmp_path / "out").keys() == {*wanted, "model.safetensors", "1_Pooling", "2_Dense"}
    for name, text in wanted.items():
        assert (tmp_path / "out" / name).read_text() == text

    also = [name.partition("/")[0] for name in private]
    mapped(PLAIN).export_weights(tmp_path / "all", state(fc=W), like=source, also=also)
    assert files(tmp_path / "all").keys() >= set(private)
    with pytest.raises(schemagen.UsageError, match=r"did you mean 'train\.py'"):
        mapped(PLAIN).export_weights(tmp_path / "typo", state(fc=W), like=source, also=["trian.py"])


def test_a_copied_config_names_no_local_path(tmp_path):
    source = publish(tmp_path / "in", {"fc.weight": W})
    token = {"content": "/a/b"}
    for name in ("config.json", "tokenizer_config.json"):
        (source / name).write_text(
            json.dumps({"_name_or_path": "/home/someone/base", "token": token})
        )
    mapped(PLAIN).export_weights(tmp_path / "out", state(fc=W), like=source)
    for name in ("config.json", "tokenizer_config.json"):
        assert json.loads((tmp_path / "out" / name).read_text()) == {
            "_name_or_path": "base",
            "token": token,
        }


def test_a_grown_vocabulary_needs_a_config_of_its_own(tmp_path):
    source, out = publish(tmp_path / "in", {"wte.weight": W}), tmp_path / "out"
    (source / "config.json").write_text('{"vocab_size": 4}')
    grown = state(wte=np.vstack([W, W]))
    with pytest.raises(schemagen.MismatchError, match=r"wte\.weight is \[8, 4\], and was \[4, 4\]"):
        mapped(PLAIN).export_weights(out, grown, like=source)
    out.mkdir()
    (out / "config.json").write_text('{"vocab_size": 8}')
    mapped(PLAIN).export_weights(out, grown, like=source)
    assert (out / "config.json").read_text() == '{"vocab_size": 8}'


def test_a_trained_leaf_without_a_tensor(tmp_path):
    module = mapped('Tensor("fc.weight", "model/fc"), Add("model/head")')
    with pytest.raises(schemagen.MismatchError, match=r'leave_out=\["model/head"\]'):
        module.export_weights(tmp_path / "out", state(fc=W, head=W))
    with pytest.raises(schemagen.UsageError, match="did you mean 'model/head'"):
        module.export_weights(tmp_path / "out", state(fc=W, head=W), leave_out=["model/haed"])
    assert files(tmp_path) == {}
    module.export_weights(tmp_path / "out", state(fc=W, head=W), leave_out=["model/head"])
    assert contents(tmp_path / "out").keys() == {"fc.weight"}


@pytest.mark.parametrize(
    "entry",
    [
        'Pad("model/cf", 2)',
        'Cast("model/cf", "float32")',
        'Convert("model/cf", "numpy:negative", "numpy:negative")',
    ],
)
def test_a_mistyped_path_is_an_error_everywhere(project, entry):
    project.write(
        "net.py", "import numpy as np\nmake = lambda: {'model': {'fc': np.ones((4, 4), 'f4')}}"
    )
    project.schema(
        'params: Params = Params(under="model")',
        f'factory="net:make", mappings={{"hf": [{PLAIN}, {entry}]}}',
    )
    project.ok("build"), project.ok("lock")
    assert project.run("lint").code == 1
    source = publish(project.root / "in", {"fc.weight": W})
    with pytest.raises(schemagen.MismatchError, match="matches no leaf; did you mean 'model/fc'"):
        project.load().import_weights(source, state(fc=W))
    with pytest.raises(schemagen.MismatchError, match="matches no leaf"):
        project.load().export_weights("out", state(fc=W))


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
