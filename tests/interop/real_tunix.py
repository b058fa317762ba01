"""The real Tunix and schemagen take turns on one run, in Tunix's own environment: `make interop`."""

import contextlib
import os
import random
import tempfile
import warnings
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import schemagen
from tests.support.project import Project
from tests.support.states import assert_same_arrays, tree_leaves

LAST = 12
TX = optax.adamw(optax.cosine_decay_schedule(1e-2, LAST))
BATCHES = list(np.random.default_rng(0).standard_normal((LAST, 8, 4), np.float32))


def full(seed=0):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.tanh, nnx.Linear(8, 4, rngs=rngs))
    return {"model": model, "optimizer": nnx.Optimizer(model, TX, wrt=nnx.Param)}


def lora(seed=0):
    """The base is the same whatever the seed, as a loaded one is."""
    layer = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
    layer.lora = nnx.LoRA(4, 2, 4, rngs=nnx.Rngs(seed))
    model = nnx.Sequential(layer, nnx.tanh)
    return {"model": model, "optimizer": nnx.Optimizer(model, TX, wrt=nnx.LoRAParam)}


def loss(model, batch):
    return ((model(batch) - batch[::-1]) ** 2).mean()


@nnx.jit
def train_step(model, optimizer, batch):
    gradients = nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model, batch)
    optimizer.update(model, gradients)


def tunix_life(make, folder, last, seed):
    config = TrainingConfig(
        eval_every_n_steps=LAST + 1,
        max_steps=last,
        checkpoint_root_directory=str(folder),
        checkpointing_options=ocp.CheckpointManagerOptions(save_interval_steps=1),
        pbar_description=None,
    )
    trainer = PeftTrainer(make(seed)["model"], TX, config).with_loss_fn(loss)
    trainer.with_gen_model_input_fn(lambda batch: {"batch": batch})
    resumed_at = trainer.train_steps
    trainer.train(BATCHES)
    return resumed_at, tree_leaves(nnx.state((trainer.model, trainer.optimizer)))


def our_life(job, make, folder, last, seed):
    with job.open_manager(folder, lambda: make(seed)) as manager:
        state = manager.restore_or_init().state
        for step in manager.until(last):
            train_step(state["model"], state["optimizer"], BATCHES[step - 1])
            manager.save(state)


def take_turns(make, root):
    project, folder = Project(root), root / "run"
    first, second, third, fourth = sorted(random.Random(make.__name__).sample(range(1, LAST), 4))
    tunix_life(make, folder, first, 0)
    factory = f"tests.interop.real_tunix:{make.__name__}"
    print(project.ok("init", factory, "--name", make.__name__, "--from", folder).out)
    project.ok("build")
    job = project.load(make.__name__)

    our_life(job, make, folder, second, 7)
    assert tunix_life(make, folder, third, 8)[0] == second
    our_life(job, make, folder, fourth, 9)
    resumed_at, found = tunix_life(make, folder, LAST, 10)
    assert resumed_at == fourth
    assert_same_arrays(found, tunix_life(make, root / "alone", LAST, 0)[1])
    print(f"{make.__name__}: turns after steps {first}, {second}, {third} and {fourth} end exact.")


if __name__ == "__main__":
    warnings.simplefilter("error", schemagen.SchemagenWarning)
    for make in (full, lora):
        with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
            take_turns(make, Path(root))
