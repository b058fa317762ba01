"""Trains the example transformer, resumes wherever it stopped, and keeps its best steps.

python -m examples.train runs/example --steps 40
"""

import argparse
from typing import Any

import grain
import jax
import numpy as np
import optax
from flax import nnx

from examples.model import Config, Transformer
from generated import pretrain
from schemagen import Best

CONFIG = Config()
TEXT = b"state is never lost or changed in silence, and old checkpoints keep loading. " * 20


def make_state(seed: int = 0) -> dict[str, Any]:
    model = Transformer(CONFIG, nnx.Rngs(params=seed, dropout=seed + 1))
    schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, warmup_steps=5, decay_steps=200)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=pretrain.filters.params)}


def make_data() -> grain.DatasetIterator[np.ndarray]:
    tokens = np.frombuffer(TEXT, np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, CONFIG.length + 1)
    batches = grain.MapDataset.source(list(windows)).shuffle(seed=0).repeat().batch(8)
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


@nnx.jit
def train_step(state: dict[str, Any], batch: jax.Array) -> jax.Array:
    def loss_of(model: Transformer) -> jax.Array:
        logits = model(batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    trained = nnx.DiffState(0, pretrain.filters.params)
    loss, grads = nnx.value_and_grad(loss_of, argnums=trained)(state["model"])
    state["optimizer"].update(state["model"], grads)
    return loss


def train(directory: str, steps: int, every: int, init_from: str | None) -> None:
    data = make_data()
    retention = {"keep": 2, "keep_every": 20, "keep_best": Best("loss")}
    with pretrain.open_manager(directory, make_state, every=every, **retention) as manager:
        restored = manager.restore_or_init(extras={"data": data}, init_from=init_from)
        state = restored.state
        print(f"Starting at step {restored.step}", flush=True)
        for step in range(restored.step + 1, steps + 1):
            loss = train_step(state, next(data))
            if manager.save(
                state, step=step, force=step == steps, extras={"data": data}, metrics={"loss": loss}
            ):
                print(f"Step {step}: loss {loss:.4f}", flush=True)
            if manager.preempted:
                print(f"Preempted at step {step}")
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=5)
    parser.add_argument("--init-from", help="another run, for a warm start")
    train(**vars(parser.parse_args()))
