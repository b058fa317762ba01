"""FP8 with block scales is multiplied out, and any other quantisation is refused by name."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import schemagen
from tests.support.published import mapped, publish

ONE = 'params: Params = Params(under="model")\n'
KERNEL = 'Tensor("fc.weight", "model/kernel", "o i -> i o")'
FP8 = jnp.float8_e4m3fn


def configure(folder, method="fp8", block=None):
    settings = {"quant_method": method, "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def quantized(seed, shape, block):
    """Codes, scales, and the weight that they stand for."""
    rng = np.random.default_rng(seed)
    codes = rng.uniform(-448, 448, shape).astype(FP8)
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    scales = rng.uniform(0.001, 0.1, grid).astype("f4")
    spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
    return codes, scales, codes.astype("f4") * spread


def kernel_of(source, shape, entries=KERNEL, dtype="f4"):
    target = {"model": {"kernel": np.ones(shape, dtype)}}
    return mapped(entries, ONE).import_weights(source, target).state["model"]["kernel"]


@pytest.mark.parametrize("skip", ["", ', Skip("fc.weight_scale_inv")'])
@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_codes_of_448_with_a_scale_of_a_thousandth(tmp_path, skip, has_config, dtype):
    codes, scales = np.full((4, 6), 448, FP8), np.full((1, 1), 0.001, "f4")
    source = publish(tmp_path, {"fc.weight": codes, "fc.weight_scale_inv": scales})
    if has_config:
        configure(source, block=[128, 128])
    expected = np.full((6, 4), np.float32(448) * np.float32(0.001)).astype(dtype)
    np.testing.assert_array_equal(kernel_of(source, (6, 4), KERNEL + skip, dtype), expected)


@pytest.mark.four_devices
@pytest.mark.parametrize("spec", [P(), P(None, "a", "b"), P("a", None, "b")])
def test_ragged_blocks_stacked_split_and_sharded(tmp_path, spec):
    files, weights = {}, []
    for layer in range(3):
        codes, scales, weight = quantized(layer, (20, 10), (8, 4))
        files |= {f"h.{layer}.w": codes, f"h.{layer}.w_scale_inv": scales}
        weights.append(weight)
    files["h.3.w"] = weights[0].astype(jnp.bfloat16)  # A layer that was left unquantised.
    stack = np.stack([*weights, files["h.3.w"].astype("f4")]).transpose(0, 2, 1)
    source = configure(publish(tmp_path, files, shards=2), block=[8, 4])  # The scales lie apart.
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b")), spec)
    target = {
        "q": jax.ShapeDtypeStruct((4, 10, 14), "f4", sharding=sharding),
        "k": jax.ShapeDtypeStruct((4, 10, 6), "f4", sharding=sharding),
    }
    module = mapped('Tensor("h.{l}.w", "model/{p}", "(p o) i -> l i o", p=["q", "k"])', ONE)
    model = module.import_weights(source, {"model": target}).state["model"]
    np.testing.assert_array_equal(model["q"], stack[..., :14])
    np.testing.assert_array_equal(model["k"], stack[..., 14:])


def test_fused_experts(tmp_path):
    codes, scales, weight = quantized(1, (3, 5, 7), (2, 4))
    source = configure(publish(tmp_path, {"up": codes, "up_scale_inv": scales}), block=[2, 4])
    kernel = kernel_of(source, (3, 5, 7), 'Tensor("up", "model/kernel")')
    np.testing.assert_array_equal(kernel, weight)


@pytest.mark.parametrize("name", ["fc.scale", "fc.weight_scale"])
def test_other_spellings_need_the_config(tmp_path, name):
    codes = np.full((2, 4), 3, FP8)
    source = publish(tmp_path, {"fc.weight": codes, name: np.uint8([[126, 129]])})
    with pytest.raises(schemagen.MismatchError, match=r"(?s)FP8.*weight_block_size"):
        kernel_of(source, (4, 2), f'{KERNEL}, Skip("{name}")')
    kernel = kernel_of(configure(source, block=[2, 2]), (4, 2))
    np.testing.assert_array_equal(kernel.T, [[1.5, 1.5, 12, 12]] * 2)


def test_without_a_config_only_evident_blocks_are_read(tmp_path):
    codes, scales, weight = quantized(1, (256, 100), (128, 128))
    source = publish(tmp_path / "whole", {"fc.weight": codes, "fc.weight_scale_inv": scales})
    np.testing.assert_array_equal(kernel_of(source, (100, 256)), weight.T)
    ragged = publish(tmp_path / "ragged", {"fc.weight": codes[:200], "fc.weight_scale_inv": scales})
    with pytest.raises(schemagen.MismatchError, match="do not tell the size of a block"):
        kernel_of(ragged, (100, 200))
    with pytest.raises(schemagen.MismatchError, match=r"need \[4, 2\] scales, not \[2, 1\]"):
        kernel_of(configure(ragged, block=[64, 64]), (100, 200))
    with pytest.raises(schemagen.DamageError, match="weight_block_size is no pair"):
        kernel_of(configure(ragged, block=[0, 64]), (100, 200))


def test_a_shard_that_lacks_its_scales_is_refused(tmp_path):
    codes, scales, _ = quantized(1, (4, 4), (2, 2))
    source = publish(tmp_path, {"fc.weight": codes, "fc.weight_scale_inv": scales}, shards=2)
    with pytest.raises(schemagen.MismatchError, match=r"have no fc\.weight_scale_inv"):
        kernel_of(configure(source, block=[2, 2]) / "part0.safetensors", (4, 4))


def test_a_leaf_of_fp8_does_not_get_the_codes_alone(tmp_path):
    codes, scales, _ = quantized(1, (4, 4), (4, 4))
    source = publish(tmp_path, {"fc.weight": codes, "fc.weight_scale_inv": scales})
    with pytest.raises(schemagen.MismatchError, match="cannot hold every scaled FP8 value"):
        kernel_of(source, (4, 4), KERNEL + ', Skip("fc.weight_scale_inv")', FP8)


OTHERS = [
    ("gptq", "GPTQ", {"qweight": "i4", "qzeros": "i4", "scales": "f2", "g_idx": "i4"}),
    ("awq", "AWQ", {"qweight": "i4", "qzeros": "i4", "scales": "f2"}),
    ("bitsandbytes", "bitsandbytes", {"weight": "u1", "weight.absmax": "f4"}),
    ("bitsandbytes", "bitsandbytes", {"weight": "i1", "SCB": "f4"}),
    ("mxfp4", "MXFP4", {"up_blocks": "u1", "up_scales": "u1"}),
    ("compressed-tensors", "compressed-tensors", {"weight_packed": "i4", "weight_scale": "f4"}),
    ("compressed-tensors", "int8 with scales", {"weight": "i1", "weight_scale": "f4"}),
    ("fbgemm_fp8", "FP8", {"weight": FP8, "weight_scale": "f4"}),
    ("fp8", "FP8", {"weight": FP8, "weight_scale": "f4"}),
]


@pytest.mark.parametrize(("other", "has_config"), list(itertools.product(OTHERS, [False, True])))
def test_others_are_refused_by_name_unless_paired(tmp_path, other, has_config):
    method, name, types = other
    files = {f"fc.{key}": np.full((2, 2), 3, dtype) for key, dtype in types.items()}
    source = publish(tmp_path, files)
    if has_config:
        configure(source, method)
        name = method
    skips = [f'Skip("{key}")' for key in files if key != "fc.weight"]
    entries = ", ".join([KERNEL, 'Cast("model", "float32")', *skips])
    with pytest.raises(schemagen.MismatchError, match=rf"is quantised \(.*{name}"):
        kernel_of(source, (2, 2), entries)

    pairs = ", ".join(f'Tensor("{key}", "model/{number}")' for number, key in enumerate(files))
    target = {"model": [np.zeros_like(tensor) for tensor in files.values()]}
    model = mapped(pairs, ONE).import_weights(source, target).state["model"]
    assert [leaf.tobytes() for leaf in model] == [tensor.tobytes() for tensor in files.values()]


def test_a_method_with_unknown_names_is_refused_by_its_config(tmp_path):
    files = {"fc.weight": np.ones((2, 2), FP8), "fc.gain": np.ones(1, "f4")}
    source = configure(publish(tmp_path, files), "novel")
    with pytest.raises(schemagen.MismatchError, match=r"is quantised \(novel\)"):
        kernel_of(source, (2, 2), KERNEL + ', Skip("fc.gain")')


def test_paired_scales_leave_the_codes_as_they_are(tmp_path):
    codes, scales, _ = quantized(1, (4, 4), (2, 2))
    source = publish(tmp_path, {"fc.weight": codes, "fc.weight_scale_inv": scales})
    module = mapped(KERNEL + ', Tensor("fc.weight_scale_inv", "model/scales")', ONE)
    target = {"model": {"kernel": np.zeros((4, 4), FP8), "scales": np.zeros((2, 2), "f4")}}
    model = module.import_weights(configure(source, block=[2, 2]), target).state["model"]
    assert model["kernel"].tobytes() == codes.T.tobytes()
    np.testing.assert_array_equal(model["scales"], scales)
