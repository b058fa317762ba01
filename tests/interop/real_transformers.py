"""Our logits beside those of the real Transformers: `make interop-transformers`.

A round trip cannot show a wrong permutation, since the export undoes it. This can.

python -m tests.interop.real_transformers PYTHON_WITH_TORCH
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import generated.gpt2
import generated.gpt2_lora
import generated.llama
from examples import finetune
from examples.published import gpt2, llama
from schemagen import Base

TOLERANCE = 2e-3


def logits(model, tokens):
    with jax.default_matmul_precision("highest"):
        return np.asarray(nnx.jit(lambda model: model(tokens))(model))


def theirs(python, source):
    script = Path(__file__).with_name("transformers_logits.py")
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "logits.npz")
        name = str(source).removeprefix("hf://")
        subprocess.run([python, script, name, finetune.TEXT, out], check=True)
        with np.load(out) as saved:
            return saved["tokens"], saved["logits"]


def compare(title, model, tokens, expected, same=True):
    largest = np.abs(logits(model, tokens) - expected).max()
    print(f"{title}: logits of up to {np.abs(expected).max():.0f} differ by at most {largest:.1e}")
    assert largest < TOLERANCE if same else largest > 100 * TOLERANCE, title


def main(python):
    base = generated.gpt2.import_weights(gpt2.SOURCE, gpt2.make_state).state["model"]
    compare("distilgpt2, imported", base, *theirs(python, gpt2.SOURCE))

    state = generated.llama.import_weights(llama.SOURCE, lambda: llama.make_state("float32")).state
    model, expected = state["model"], theirs(python, llama.SOURCE)
    compare("SmolLM2, imported", model, *expected)
    for kernel in (model.blocks.attn.query.kernel, model.blocks.attn.key.kernel):
        kernel[...] = jax.numpy.concatenate([kernel[..., 0::2], kernel[..., 1::2]], axis=-1)
    compare("Control, SmolLM2 without the rotary permutation", model, *expected, same=False)

    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        finetune.train(run, steps=10, every=10)
        expected = theirs(python, run / "merged")
        tuned = generated.gpt2_lora.restore(
            run / "steps", finetune.make_state, base=Base(gpt2.SOURCE, mapping="hf")
        )
    compare("distilgpt2 with LoRA, merged and exported", tuned.state["model"], *expected)
    compare("Control, distilgpt2 without the adapters", base, *expected, same=False)
    print("Transformers loaded all three with no missing or unexpected key.")


if __name__ == "__main__":
    main(*sys.argv[1:])
