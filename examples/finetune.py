"""Fine-tunes distilgpt2 with LoRA, is killed, resumes, and exports merged weights and an adapter.

python -m examples.finetune [runs/finetune]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from examples.published.gpt2 import SOURCE, Config, Gpt2
from examples.published.gpt2 import make_state as make_plain_state
from generated import gpt2, gpt2_lora
from schemagen import Base

MODEL, RATE = Config(lora_rank=8), 2e-3
PROMPT = "A checkpoint is"
TEXT = """A checkpoint is a promise to the job that comes next.
It keeps every weight, and it changes none in silence.
When the job is killed, the next one goes on."""


def make_state() -> dict[str, Any]:
    model = Gpt2(MODEL, nnx.Rngs(0))
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(RATE))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=gpt2_lora.filters.adapters)}


def load_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(SOURCE.removeprefix("hf://"), "tokenizer.json"))


@nnx.jit
def train_step(state: dict[str, Any], batch: jax.Array) -> jax.Array:
    def loss_of(model: Gpt2) -> jax.Array:
        logits = model(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    trained = nnx.DiffState(0, gpt2_lora.filters.adapters)
    loss, grads = nnx.value_and_grad(loss_of, argnums=trained)(state["model"])
    state["optimizer"].update(state["model"], grads)
    return loss


def train(directory: Path, steps: int, every: int) -> None:
    """The whole job. It is the same at the first start and after any restart."""
    batch = np.array([load_tokenizer().encode(TEXT).ids])
    run, config = directory / "steps", {"model": MODEL, "rate": RATE, "text": TEXT}
    with gpt2_lora.open_manager(run, make_state, config=config, every=every, keep=2) as manager:
        # A resume reads the base again, and holds it against the step's checksums.
        restored = manager.restore_or_init(init_from=Base(SOURCE, mapping="hf"))
        state = restored.state
        print(f"Starting at step {restored.number}", flush=True)
        for step in manager.until(steps):
            loss = train_step(state, batch)
            if manager.save(state):
                print(f"Step {step}: loss {loss:.4f}", flush=True)
    # A preempted job has ended by now, so only a finished one exports.
    gpt2_lora.export_weights(directory / "merged", state, like=SOURCE)
    gpt2_lora.export_weights(directory / "adapter", state, like=SOURCE, adapter=True)


def sample(source: str | Path, length: int = 24) -> str:
    """The likeliest continuation of the prompt, by a model without adapters."""
    model = gpt2.import_weights(source, make_plain_state).state["model"]
    tokenizer = load_tokenizer()
    prompt = tokenizer.encode(PROMPT).ids
    tokens = np.array([prompt + [0] * (length - len(prompt))])  # One shape, so one compilation.
    for position in range(len(prompt), length):
        tokens[0, position] = likeliest(model, tokens)[0, position - 1]
    return tokenizer.decode(tokens[0].tolist())


@nnx.jit
def likeliest(model: Gpt2, tokens: jax.Array) -> jax.Array:
    return model(tokens).argmax(axis=-1)


def run_job(directory: Path, steps: int, every: int, kill_after: int | None = None) -> None:
    options = [str(directory), f"--steps={steps}", f"--every={every}", "--job"]
    command = [sys.executable, "-m", "examples.finetune", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"  {line}", end="", flush=True)
            if line.startswith(f"Step {kill_after}:"):
                process.kill()
                print("  Killed with SIGKILL.")
                return
    if process.returncode or kill_after:
        sys.exit(f"The job ended unexpectedly, with exit code {process.returncode}.")


def show(directory: Path, steps: int, every: int) -> None:
    print(f"Before: {sample(SOURCE)!r}")
    print("A job that is killed:", flush=True)
    # A save waits for the one before it, so the first is committed once the second has begun.
    run_job(directory, steps, every, kill_after=2 * every)
    print("The same command again:", flush=True)
    run_job(directory, steps, every)
    print(f"The merged weights are in {directory / 'merged'}.")
    print(f"The adapter, for PEFT, is in {directory / 'adapter'}.")
    print(f"After: {sample(directory / 'merged')!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", help="the default is temporary")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--job", action="store_true", help="only train and export, with no kill")
    args = parser.parse_args()
    if not args.job and args.directory and args.directory.exists():
        parser.error(f"{args.directory} exists. Name a new folder, or resume it with --job.")
    if not args.job and args.steps <= 2 * args.every:
        parser.error("The job is killed at its second save, so --steps must lie beyond that.")
    work = train if args.job else show
    if args.directory:
        work(args.directory, args.steps, args.every)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            work(Path(temporary), args.steps, args.every)
