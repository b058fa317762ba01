"""`schemagen map` on real published weights, downloaded by name: `make weights`."""

import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import generated.gpt2
import generated.llama
import generated.resnet
import schemagen
from examples.published import gpt2, llama, resnet
from schemagen.plan.inventory import Leaf
from schemagen.plan.spec import Role
from schemagen.weights.draft import Member, TensorSource, draft
from schemagen.weights.mapping.resolution import resolve_mapping
from schemagen.weights.published import open_published
from tests.downloads import skeletons
from tests.support.drafts import accept_comments, drafted, module_with

FIELDS = 'params: Params = Params(under="model")'


class Module(NamedTuple):
    """What one module, or one bare array, is called. A * stands for the number of a layer."""

    published: str
    skeleton: str
    other: str  # In a second naming, with plain kernels. Without a *, its layers are scanned.


def attention(published, parts, skeleton, other, other_parts):
    names = zip(parts.split(), ["query", "key", "value", "out"], other_parts.split(), strict=True)
    return [Module(f"{published}.{a}", f"{skeleton}/{b}", f"{other}/{c}") for a, b, c in names]


def below(published, skeleton, other, modules):
    return [Module(published + a, skeleton + b, other + c) for a, b, c in modules]


def t5_stack(name, short, mlp):
    block = [
        *attention("0.SelfAttention", "q k v o", "attn", "self_attention", "wq wk wv wo"),
        ("0.layer_norm", "attn_norm", "ln1"),
        (f"{mlp}.layer_norm", "mlp_norm", f"ln{mlp + 1}"),
        (f"{mlp}.DenseReluDense.wi", "mlp/up", "ffn/linear1"),
        (f"{mlp}.DenseReluDense.wo", "mlp/down", "ffn/linear2"),
    ]
    if name == "decoder":
        block += attention("1.EncDecAttention", "q k v o", "cross_attn", "xattn", "wq wk wv wo")
        block.append(("1.layer_norm", "cross_norm", "ln2"))
    bias = f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return [
        *below(f"{name}.block.*.layer.", f"{name}/blocks/*/", f"{short}/layers/", block),
        Module(bias, f"{name}/rel_bias", f"{short}/relpos"),
        Module(f"{name}.final_layer_norm", f"{name}/norm", f"{short}/ln_out"),
    ]


def whisper_stack(name, other):
    parts = "q_proj k_proj v_proj out_proj"
    block = [
        *attention("self_attn", parts, "attn", "mha", "to_q to_k to_v to_out"),
        ("self_attn_layer_norm", "attn_norm", "pre_attention_norm"),
        ("final_layer_norm", "mlp_norm", "pre_ffn_norm"),
        ("fc1", "mlp/up", "feed_forward/dense_0"),
        ("fc2", "mlp/down", "feed_forward/dense_1"),
    ]
    if name == "decoder":
        block += attention("encoder_attn", parts, "cross_attn", "cross", "to_q to_k to_v to_out")
        block.append(("encoder_attn_layer_norm", "cross_norm", "pre_cross_norm"))
    return [
        *below(f"model.{name}.layers.*.", f"{name}/blocks/*/", f"{other}/layer_*/", block),
        Module(f"model.{name}.embed_positions", f"{name}/positions", f"{other}/pos_emb"),
        Module(f"model.{name}.layer_norm", f"{name}/norm", f"{other}/final_norm"),
    ]


T5 = [
    Module("shared", "embed", "token_embedder"),
    *t5_stack("encoder", "enc", mlp=1),
    *t5_stack("decoder", "dec", mlp=2),
]
WHISPER = [
    Module("model.decoder.embed_tokens", "decoder/embed", "text_decoder/tok_emb"),
    Module("model.encoder.conv1", "encoder/conv1", "audio_encoder/stem/conv_0"),
    Module("model.encoder.conv2", "encoder/conv2", "audio_encoder/stem/conv_1"),
    *whisper_stack("encoder", "audio_encoder"),
    *whisper_stack("decoder", "text_decoder"),
]
DINO_BLOCK = [
    *attention(
        "attention",
        "attention.query attention.key attention.value output.dense",
        "attn",
        "attention",
        "q k v proj",
    ),
    ("norm1", "attn_norm", "norms/0"),
    ("norm2", "mlp_norm", "norms/1"),
    ("layer_scale1.lambda1", "attn_scale", "gamma_1"),
    ("layer_scale2.lambda1", "mlp_scale", "gamma_2"),
    ("mlp.fc1", "mlp/up", "mlp/layers/0"),
    ("mlp.fc2", "mlp/down", "mlp/layers/2"),
]
DINO = [
    Module("embeddings.cls_token", "cls", "class_token"),
    Module("embeddings.mask_token", "mask", "mask_embedding"),
    Module("embeddings.position_embeddings", "positions", "pos_embed"),
    Module("embeddings.patch_embeddings.projection", "patches", "patch_embed/conv"),
    Module("layernorm", "norm", "final_ln"),
    *below("encoder.layer.*.", "blocks/*/", "layers/*/", DINO_BLOCK),
]


class Model(NamedTuple):
    repository: str
    factory: str
    modules: list[Module]
    unused: tuple[str, ...] = ()  # Tensors that the published model's own code ignores.


T5_UNUSED = ("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight",)
models = pytest.mark.parametrize(
    "model",
    [
        Model("google-t5/t5-small", "t5", T5, T5_UNUSED),
        Model("openai/whisper-tiny", "whisper", WHISPER),
        Model("facebook/dinov2-small", "dino", DINO),
    ],
    ids=lambda model: model.factory,
)


def in_flax(name, tensor):
    """The name that Flax gives a tensor within its module, and the tensor in Flax's layout."""
    if name.endswith(".bias"):
        return "/bias", tensor
    if not name.endswith(".weight"):
        return "", tensor
    if tensor.ndim == 1:
        return "/scale", tensor
    if re.search("shared|embed_|relative", name):
        return "/embedding", tensor
    return "/kernel", np.moveaxis(tensor, (0, 1), (-1, -2))


def converted(model, naming):
    """Each leaf's value, by a conversion that shares no code with schemagen."""
    tensors = load_file(hf_hub_download(model.repository, "model.safetensors"))
    layers = {}
    for module in model.modules:
        expression = re.escape(module.published).replace(r"\*", r"(\d+)") + r"(?:\.weight|\.bias)?"
        for name in list(tensors):
            found = re.fullmatch(expression, name)
            if found:
                ending, value = in_flax(name, tensors.pop(name))
                layer = "".join(found.groups())
                path = getattr(module, naming).replace("*", layer) + ending
                layers.setdefault(path, {})[int(layer or 0)] = value
    assert tuple(tensors) == model.unused

    leaves = {}
    for path, values in layers.items():
        ordered = [values[layer] for layer in sorted(values)]
        leaves[path] = np.stack(ordered) if len(ordered) > 1 else ordered[0]
    return leaves


def by_path(model):
    flat = nnx.to_flat_state(nnx.state(model))
    return {"/".join(map(str, path)): variable[...] for path, variable in flat}


@models
def test_a_draft_gives_each_leaf_of_an_nnx_model_its_tensor(project, model):
    source = f"hf://{model.repository}"
    text = drafted(project, source, f"tests.downloads.skeletons:{model.factory}", FIELDS)
    assert text.count("# Skip") == len(model.unused)
    # Whisper's keys have no bias, and those of nnx.MultiHeadAttention do.
    assert all(path.endswith("/key/bias") for path in re.findall(r'# Add\("(.*?)"', text))

    module = module_with(accept_comments(text), FIELDS)
    restored = module.import_weights(source, getattr(skeletons, model.factory))
    imported = by_path(restored.state["model"])
    for path, value in converted(model, "skeleton").items():
        leaf = imported.pop(path.replace("positions/embedding", "positions"))
        assert np.array_equal(leaf, value.reshape(leaf.shape)), path
    assert all(path.endswith("/key/bias") for path in imported)


def entries_drafted_for(source, leaves):
    forms = open_published(source).forms
    tensors = [Member(name, form.shape, form.dtype) for name, form in forms.items()]
    lines = draft(TensorSource(tensors, set(), lambda first, second: False), leaves)
    return "\n".join(["[", *(f"    {line}" for line in lines), "]"])


@models
def test_a_draft_serves_a_second_naming_too(model):
    expected = converted(model, "other")
    leaves = []
    target = {}
    for path, value in expected.items():
        keys = ("model", *path.split("/"))
        leaves.append(Leaf(keys, value.shape, "float32", role=Role.PARAMS))
        target[keys] = np.zeros_like(value)
    source = f"hf://{model.repository}"
    text = entries_drafted_for(source, leaves)
    assert text.count("# Skip") == len(model.unused) and "# Add" not in text

    module = module_with(accept_comments(text), FIELDS)
    state = module.import_weights(source, nnx.traversals.unflatten_mapping(target)).state
    imported = nnx.traversals.flatten_mapping(state["model"], sep="/")
    assert [path for path in expected if not np.array_equal(imported[path], expected[path])] == []


@pytest.mark.parametrize(
    ("schema", "example", "left_out"),
    [
        (generated.gpt2, gpt2, "c_attn"),
        (generated.llama, llama, None),
        (generated.resnet, resnet, None),
    ],
    ids=["gpt2", "llama", "resnet"],
)
def test_a_draft_pairs_as_the_mapping_written_by_hand_does(schema, example, left_out):
    flat = nnx.to_flat_state(nnx.state(nnx.eval_shape(example.make_state)["model"]))
    leaves = []
    for path, variable in flat:
        (value,) = jax.tree.leaves(variable)
        keys = ("model", *map(str, path))
        leaves.append(Leaf(keys, value.shape, value.dtype.name, role=Role.PARAMS))
    entries = eval(entries_drafted_for(example.SOURCE, leaves), {"Tensor": schemagen.Tensor})
    guessed = resolve_mapping(entries, leaves)
    assert not guessed.misfits

    by_hand = resolve_mapping(schema._SCHEMA.rules.spec.mappings["hf"], leaves)
    for path, (right,) in by_hand.pairings.items():
        if left_out and left_out in right.entry.name.text:
            assert path not in guessed.pairings
            continue
        (pairing,) = guessed.pairings[path]
        assert (pairing.tensors, pairing.shape) == (right.tensors, right.shape)
        if example is gpt2:  # Even its square kernels are stored as (in, out).
            assert pairing.pattern.left == pairing.pattern.right
