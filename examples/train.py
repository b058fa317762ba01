"""Trains the example transformer, resumes wherever it stopped, and keeps its best steps.

python -m examples.train runs/example --steps 40
"""

import argparse
import dataclasses
from typing import Any

import grain
import jax
import numpy as np
import optax
from flax import nnx

from examples.model import Config, Transformer
from generated import example
from schemagen import Best


@dataclasses.dataclass(frozen=True)
class Recipe:
    peak_rate: float = 1e-2
    warmup_steps: int = 5
    decay_steps: int = 200
    batch_size: int = 8
    data_seed: int = 0


CONFIG = Config()
RECIPE = Recipe()
TEXT = b"state is never lost or changed in silence, and old checkpoints keep loading. " * 20


def make_config() -> dict[str, object]:
    return {"model": CONFIG, "recipe": RECIPE}


def make_state(seed: int = 0) -> dict[str, Any]:
    model = Transformer(CONFIG, nnx.Rngs(params=seed, dropout=seed + 1))
    schedule = optax.warmup_cosine_decay_schedule(
        1e-3, RECIPE.peak_rate, RECIPE.warmup_steps, RECIPE.decay_steps
    )
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=example.filters.params)}


def make_data() -> grain.DatasetIterator[np.ndarray]:
    tokens = np.frombuffer(TEXT, np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONFIG.length + 1)
    shuffled = grain.MapDataset.source(list(windows)).shuffle(seed=RECIPE.data_seed)
    batches = shuffled.repeat().batch(RECIPE.batch_size)
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


@nnx.jit
def train_step(state: dict[str, Any], batch: jax.Array) -> jax.Array:
    def loss_of(model: Transformer) -> jax.Array:
        logits = model(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    trained = nnx.DiffState(0, example.filters.params)
    loss, grads = nnx.value_and_grad(loss_of, argnums=trained)(state["model"])
    state["optimizer"].update(state["model"], grads)
    return loss


def train(directory: str, steps: int, every: int, init_from: str | None, accept: list[str]) -> None:
    """Trains up to `steps`. A preemption saves the state, and ends the process with code 75."""
    data = make_data()
    with example.open_manager(
        directory,
        make_state,
        config=make_config(),
        every=every,
        keep=2,
        keep_every=20,
        keep_best=Best("loss"),
        signals=["SIGUSR1"],
    ) as manager:
        restored = manager.restore_or_init(
            extras={"data": data}, init_from=init_from, accept=accept
        )
        print(f"Starting at step {restored.number}", flush=True)
        tokens = restored.extras["tokens"]
        for step, batch in manager.until(steps, data):
            loss = train_step(restored.state, batch)
            tokens += batch[:, 1:].size
            if manager.save(restored.state, extras={"tokens": tokens}, metrics={"loss": loss}):
                print(f"Step {step}: loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--init-from", help="another run, for a warm start")
    parser.add_argument("--accept", nargs="*", default=[], help="settings that are meant to change")
    train(**vars(parser.parse_args()))
