"""`schemagen map`. Each draft is judged by what an import through it gives."""

import ml_dtypes
import numpy as np
import pytest
from flax.nnx.traversals import flatten_mapping, unflatten_mapping
from safetensors.numpy import load_file

from schemagen import MismatchError
from tests.support.drafts import accept_comments, drafted, module_with
from tests.support.published import publish

FIELDS = 'params: Params = Params(under="model")'
NET = """\
import ml_dtypes, numpy as np
from flax.nnx.traversals import unflatten_mapping

def make():
    leaves = {{path: np.zeros(shape, dtype) for path, shape, dtype in {forms!r}}}
    return {{"model": unflatten_mapping(leaves, sep="/")}}
"""


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def prepare(project, tensors, leaves):
    forms = [(path, value.shape, value.dtype.name) for path, value in leaves.items()]
    project.write("net.py", NET.format(forms=forms))
    publish(project.root / "in", {name: value.copy() for name, value in tensors.items()})


def draft_for(project, tensors, leaves):
    prepare(project, tensors, leaves)
    return drafted(project, "in", "net:make", FIELDS)


def assert_imports(text, leaves):
    blank = {path: np.zeros_like(value) for path, value in leaves.items()}
    target = {"model": unflatten_mapping(blank, sep="/")}
    state = module_with(text, FIELDS).import_weights("in", target).state
    for path, value in flatten_mapping(state["model"], sep="/").items():
        np.testing.assert_allclose(np.float32(value), np.float32(leaves[path]), 1e-6, err_msg=path)


def line_of(text, name):
    (line,) = [line for line in text.splitlines() if f'("{name}"' in line]
    return line.strip()


def fp8():
    codes = np.full((128, 256), 448, ml_dtypes.float8_e4m3fn)
    return {"fc.weight": codes, "fc.weight_scale_inv": np.full((1, 2), 0.001, np.float32)}


def test_fp8_scales_get_no_line_and_are_multiplied_out(project):
    leaves = {"fc/kernel": np.full((256, 128), 0.448, np.float32)}
    text = draft_for(project, fp8(), leaves)
    assert "scale" not in text
    assert_imports(text, leaves)


def test_a_quantised_model_takes_codes_and_scales(project):
    tensors = {"fc.weight": np.int8(9 * random(6, 4)), "fc.weight_scale": random(6)}
    leaves = {"fc/kernel": tensors["fc.weight"].T, "fc/kernel_scale": random(6)}
    assert_imports(draft_for(project, tensors, leaves), leaves)


def test_a_scale_without_a_leaf_is_not_offered_a_skip(project):
    tensors = {"fc.weight": np.int8(9 * random(6, 4)), "fc.weight_scale": random(6)}
    text = draft_for(project, tensors, {"fc/kernel": tensors["fc.weight"].T})
    assert "Skip" not in text and '"fc.weight_scale" is part of a quantised weight' in text


def test_another_quantisation_is_refused_by_name(project):
    tensors = {"fc.qweight": np.ones((1, 4), np.int32), "fc.scales": random(1, 4)}
    prepare(project, tensors, {"fc/kernel": random(8, 4), "fc/bias": random(4)})
    project.schema(FIELDS, 'factory="net:make"')
    project.ok("build")
    project.ok("lock")
    result = project.run("map", "in", "--schema", "job")
    assert result.code != 0 and "GPTQ" in result.err and not result.out


def test_a_head_that_equals_the_embedding_is_tied_and_exported_trained(project):
    table = random(3000, 4)
    leaves = {"embed/embedding": table}
    text = draft_for(project, {"wte.weight": table, "lm_head.weight": table}, leaves)
    assert "Skip" not in text and "tied" in line_of(text, "lm_head.weight")
    assert_imports(text, leaves)

    trained = {"model": {"embed": {"embedding": table + 1}}}
    module_with(text, FIELDS).export_weights("out", trained, like="in")
    assert np.array_equal(load_file("out/model.safetensors")["lm_head.weight"], table + 1)


def test_a_head_that_differs_is_neither_tied_nor_skipped(project):
    table = random(3000, 4)
    head = table.copy()
    head[-1, -1] += 1
    leaves = {"embed/embedding": table}
    text = draft_for(project, {"wte.weight": table, "lm_head.weight": head}, leaves)
    line = line_of(text, "lm_head.weight")
    assert line.startswith("# Skip") and "loses what it holds" in line
    with pytest.raises(MismatchError, match=r"lm_head\.weight"):
        assert_imports(text, leaves)


def test_tensors_that_are_equal_as_zeros_are_not_tied(project):
    zeros = np.zeros(4, np.float32)
    text = draft_for(project, {"fc.bias": zeros, "pooler.bias": zeros}, {"fc/bias": zeros})
    assert line_of(text, "pooler.bias").startswith("# Skip")


def test_a_head_that_the_files_leave_out_is_tied_to_the_embedding(project):
    table = random(10, 4)
    leaves = {"embed/embedding": table, "head/kernel": table.T}
    text = draft_for(project, {"wte.weight": table}, leaves)
    assert "GUESS: tied" in text
    assert_imports(text, leaves)


@pytest.mark.parametrize(
    ("name", "shape", "path", "leaf_shape"),
    [
        ("experts.weight", (3, 8, 8), "experts/kernel", (3, 8, 8)),
        ("experts.weight", (8, 8, 3), "experts/kernel", (8, 8, 3)),
        ("fc.weight", (8, 8), "fc/kernel", (8, 8)),
        ("conv.weight", (4, 4, 3, 3), "conv/kernel", (3, 3, 4, 4)),
        ("q.weight", (6, 4), "query/kernel", (4, 2, 3)),
        ("pooler.weight", (6, 4), "reward/kernel", (4, 6)),
    ],
)
def test_what_names_and_shapes_leave_open_is_a_guess(project, name, shape, path, leaf_shape):
    line = line_of(draft_for(project, {name: random(*shape)}, {path: random(*leaf_shape)}), name)
    assert line.startswith("Tensor") and "# GUESS" in line


def test_axes_of_size_one_are_dropped_and_added(project):
    tensors = {"cls_token": random(1, 1, 4), "pos_embed": random(1, 5, 4), "gain": random(3)}
    leaves = {
        "cls": tensors["cls_token"][0, 0],
        "positions": tensors["pos_embed"][0],
        "gain": tensors["gain"][None, None],
    }
    text = draft_for(project, tensors, leaves)
    assert "GUESS" not in text
    assert_imports(text, leaves)


def test_only_the_first_of_two_numbers_counts_layers(project):
    tensors = {}
    leaves = {}
    for layer in range(3):
        names = {
            "0.SelfAttention.q.weight": ("attn/query/kernel", (6, 4)),
            "0.layer_norm.weight": ("norm1/scale", (4,)),
            "1.DenseReluDense.wi.weight": ("mlp/up/kernel", (8, 4)),
            "1.layer_norm.weight": ("norm2/scale", (4,)),
        }
        for name, (path, shape) in names.items():
            value = random(*shape, seed=len(tensors))
            tensors[f"block.{layer}.layer.{name}"] = value
            leaves[f"layers/{layer}/{path}"] = value.T
    text = draft_for(project, tensors, leaves)
    assert text.count("Tensor(") == 4
    assert_imports(text, leaves)


@pytest.mark.parametrize(
    "paths",
    [
        ("audio/{}/self_attn", "text/{}/self_attn", "text/{}/src_attn"),
        ("enc/Block_{}/Attention_0", "dec/Block_{}/Attention_0", "dec/Block_{}/Attention_1"),
    ],
)
def test_three_attentions_are_told_apart(project, paths):
    names = ("encoder.{}.self_attn", "decoder.{}.self_attn", "decoder.{}.encoder_attn")
    tensors = {}
    leaves = {}
    for name, path in zip(names, paths, strict=True):
        for layer in range(3):
            value = random(6, 4, seed=len(tensors))
            tensors[f"{name.format(layer)}.q_proj.weight"] = value
            leaves[f"{path.format(layer)}/query/kernel"] = value.T
    assert_imports(draft_for(project, tensors, leaves), leaves)


def test_layers_and_experts_are_stacked(project):
    stack = random(2, 3, 4, 6)
    tensors = {}
    for layer, expert in np.ndindex(2, 3):
        tensors[f"layers.{layer + 1}.experts.{expert}.up.weight"] = stack[layer, expert].T
    leaves = {"layers/experts/up/kernel": stack}
    assert_imports(draft_for(project, tensors, leaves), leaves)


def test_a_variable_does_not_claim_a_neighbour(project):
    tensors = {"net.0.bias": random(4), "net.2.bias": random(4, seed=1), "head.bias": random(3)}
    leaves = dict(zip(["0/bias", "1/bias", "head/bias"], tensors.values(), strict=True))
    assert_imports(draft_for(project, tensors, leaves), leaves)


def test_an_adapter_is_not_offered_an_add(project):
    leaves = {"fc/kernel": random(4, 6), "fc/lora_a": random(4, 2), "fc/lora_b": random(2, 6)}
    text = draft_for(project, {"fc.weight": random(6, 4)}, leaves)
    assert "Add" not in text and text.count("declare it in a Lora") == 2


def test_names_stay_text(project):
    odd = '"\\\n1/0,#*'
    tensors = {f"a{odd}": random(4), f"b{odd}": random(4, seed=1), f"c{odd}": random(5)}
    leaves = {'a"\n': tensors[f"a{odd}"], 'b"\n': tensors[f"b{odd}"], 'd"\n*': np.zeros(7, "f4")}
    assert_imports(accept_comments(draft_for(project, tensors, leaves)), leaves)


def test_a_name_with_a_brace_is_reported(project):
    text = draft_for(project, {"{x}\n.bias": random(4)}, {"bias": random(4)})
    assert eval(text) == [] and r"'{x}\n.bias' cannot be written" in text
