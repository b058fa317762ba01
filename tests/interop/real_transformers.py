"""Our logits beside those of the real Transformers and PEFT: `make interop-transformers`.

A round trip cannot show a wrong permutation, since the export undoes it. This can.

python -m tests.interop.real_transformers PYTHON_WITH_TORCH
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

import generated.gpt2
import generated.gpt2_lora
import generated.llama
import schemas.llama
from examples import finetune
from examples.published import gpt2, llama
from schemagen import Base, Lora
from tests.support.published import mapped

TOLERANCE = 2e-3
RANK, SCALE = 4, 2.0  # Of the adapters of SmolLM2.
LLAMA_FIELDS = """\
adapters: Params = Params("nnx.LoRAParam", under="model")
base: Frozen = Frozen("nnx.Param", under="model")
"""


class Expected(NamedTuple):
    tokens: np.ndarray
    logits: np.ndarray


class Adapted(nnx.Module):
    """A stack of projections, each with an adapter. A scan calls it for one layer."""

    def __init__(self, kernel, input_axes, rngs):
        depth = kernel.shape[0]
        inputs = math.prod(kernel.shape[1 : 1 + input_axes])
        self.output_shape = kernel.shape[1 + input_axes :]
        self.kernel = kernel
        self.a = nnx.LoRAParam(0.03 * rngs.normal((depth, inputs, RANK)))
        self.b = nnx.LoRAParam(0.03 * rngs.normal((depth, RANK, math.prod(self.output_shape))))

    def __call__(self, x):
        flat = x.reshape(*x.shape[:2], -1)
        projected = flat @ self.kernel[...].reshape(flat.shape[-1], -1)
        update = flat @ self.a[...] @ self.b[...]
        return (projected + SCALE * update).reshape(*x.shape[:2], *self.output_shape)


def make_adapted_llama():
    state, rngs = llama.make_state("float32"), nnx.Rngs(1)
    attn, mlp = state["model"].blocks.attn, state["model"].blocks.mlp
    attn.query = Adapted(attn.query.kernel, 1, rngs)
    attn.key = Adapted(attn.key.kernel, 1, rngs)
    attn.value = Adapted(attn.value.kernel, 1, rngs)
    attn.out = Adapted(attn.out.kernel, 2, rngs)
    mlp.down = Adapted(mlp.down.kernel, 1, rngs)
    return state


def theirs(python, source, *options):
    script = Path(__file__).with_name("transformers_logits.py")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits.npz")
        name = str(source).removeprefix("hf://")
        subprocess.run([python, script, name, finetune.TEXT, out, *options], check=True)
        with np.load(out) as saved:
            return Expected(saved["tokens"], saved["logits"])


def difference(title, model, expected):
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(nnx.jit(lambda model: model(expected.tokens))(model))
    largest = np.abs(logits - expected.logits).max()
    size = np.abs(expected.logits).max()
    print(f"{title}: logits of up to {size:.0f} differ by at most {largest:.1e}", flush=True)
    return largest


def compare(title, model, expected):
    assert difference(title, model, expected) < TOLERANCE, title


def control(title, model, expected):
    assert difference(f"Control, {title}", model, expected) > 100 * TOLERANCE, title


def undo_rotary_permutation(leaf):
    by_head = leaf[...].reshape(-1, llama.Config().head_size)
    halves = jax.numpy.concatenate([by_head[:, 0::2], by_head[:, 1::2]], axis=-1)
    leaf[...] = halves.reshape(leaf.shape)


def check_gpt2(python, folder):
    base = generated.gpt2.import_weights(gpt2.SOURCE, gpt2.make_state).state["model"]
    compare("distilgpt2, imported", base, theirs(python, gpt2.SOURCE))

    finetune.train(folder, steps=10, every=10)
    tuned = generated.gpt2_lora.restore(
        folder / "steps", finetune.make_state, base=Base(gpt2.SOURCE, mapping="hf")
    ).state["model"]
    compare("distilgpt2 with LoRA, merged and exported", tuned, theirs(python, folder / "merged"))
    expected = theirs(python, gpt2.SOURCE, "--adapter", folder / "adapter")
    compare("distilgpt2, our adapter in PEFT", tuned, expected)
    control("distilgpt2 without our adapter", base, expected)
    expected = theirs(python, gpt2.SOURCE, "--adapter", folder / "adapter", "--auto")
    compare("distilgpt2, our adapter in AutoPeftModel", tuned, expected)

    settings = {"target_modules": ["c_attn", "attn.c_proj"], "fan_in_fan_out": True}
    options = ["--adapter", folder / "theirs", "--create", json.dumps(settings)]
    expected = theirs(python, gpt2.SOURCE, *options)
    imported = generated.gpt2_lora.import_weights(
        gpt2.SOURCE, finetune.make_state, adapter=folder / "theirs"
    )
    compare("distilgpt2, PEFT's adapter imported", imported.state["model"], expected)
    control("distilgpt2 without PEFT's adapter", base, expected)


def check_llama(python):
    state = generated.llama.import_weights(llama.SOURCE, lambda: llama.make_state("float32")).state
    model, expected = state["model"], theirs(python, llama.SOURCE)
    compare("SmolLM2, imported", model, expected)
    undo_rotary_permutation(model.blocks.attn.query.kernel)
    undo_rotary_permutation(model.blocks.attn.key.kernel)
    control("SmolLM2 without the rotary permutation", model, expected)


def check_llama_adapters(python, folder):
    module = "model/blocks/{m}/{p}"
    lora = Lora(f"{module}/kernel", a=f"{module}/a", b=f"{module}/b", scale=SCALE)
    schema = mapped(", ".join(map(repr, [*schemas.llama.HF, lora])), LLAMA_FIELDS)

    state = schema.import_weights(llama.SOURCE, make_adapted_llama).state
    schema.export_weights(folder / "ours", state, adapter=True, like=llama.SOURCE)
    expected = theirs(python, llama.SOURCE, "--adapter", folder / "ours")
    compare("SmolLM2, our adapter in PEFT", state["model"], expected)
    expected = theirs(python, llama.SOURCE, "--adapter", folder / "ours", "--auto")
    compare("SmolLM2, our adapter in AutoPeftModel", state["model"], expected)
    undo_rotary_permutation(state["model"].blocks.attn.query.b)
    control("SmolLM2, our adapter without the rotary permutation", state["model"], expected)

    settings = {
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"],
        "r": RANK,
        "lora_alpha": SCALE * math.sqrt(RANK),
        "use_rslora": True,
    }
    options = ["--adapter", folder / "theirs", "--create", json.dumps(settings)]
    expected = theirs(python, llama.SOURCE, *options)
    state = schema.import_weights(llama.SOURCE, state, adapter=folder / "theirs").state
    compare("SmolLM2, PEFT's adapter imported", state["model"], expected)
    undo_rotary_permutation(state["model"].blocks.attn.query.b)
    control("SmolLM2, PEFT's adapter without the rotary permutation", state["model"], expected)


def main(python):
    with tempfile.TemporaryDirectory() as folder:
        check_llama_adapters(python, Path(folder, "llama"))
        check_gpt2(python, Path(folder, "gpt2"))
        check_llama(python)
    print("Transformers and PEFT loaded all of them with no missing key.")


if __name__ == "__main__":
    main(*sys.argv[1:])
