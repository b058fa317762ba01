"""The real Kauldron and schemagen take turns on one run, in its own environment: `make interop`.

Run it through `tests/interop/offline`. Kauldron stores no random state, but derives dropout and the
order of the data from its seeds. So the model has no dropout, and the data has a seed of its own.
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", TQDM_DISABLE="1")

import json

import numpy as np
import optax
from flax import linen as nn
from kauldron import kd

from tests.interop import turns
from tests.support.states import assert_same_arrays, tree_leaves

TURNS, LAST = (2, 4, 7, 9), 11
PAIRS = np.random.default_rng(0).standard_normal((20, 2, 4), np.float32)
ROWS = [{"x": x, "y": y} for x, y in PAIRS]
ROLES = {"params": "Params", "collections": "Aux", "opt_state": "OptState", "step": "Step"}
SCHEDULE = optax.cosine_decay_schedule(1e-2, 2 * LAST)
CHAIN = {
    "clip": optax.clip_by_global_norm(1.0),
    "adam": optax.scale_by_adam(),
    "rate": optax.scale_by_learning_rate(SCHEDULE),
}
WITH_EMA = kd.optim.named_chain(**CHAIN, ema=kd.optim.ema_params(decay=0.9))
OPTIMIZERS = {
    "named_chain": kd.optim.named_chain(**CHAIN),
    "partial_updates": kd.optim.partial_updates(WITH_EMA, kd.optim.select("head")),
    "ema_params": WITH_EMA,
}


class Net(nn.Module):
    x: kd.kontext.Key = "batch.x"
    is_training = kd.nn.train_property()

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=not self.is_training)(nn.Dense(8, name="stem")(x))
        return {"y": nn.Dense(4, name="head")(nn.tanh(x))}


def make_trainer(optimizer, workdir=".", last=LAST, seed=0):
    def data(**options):
        return kd.data.py.DataSource(ROWS, batch_size=4, seed=0, num_workers=0, **options)

    evaluator = kd.evals.Evaluator(
        run=kd.evals.EveryNSteps(1),
        ds=data(shuffle=False),
        num_batches=1,
        metrics={"norm": kd.metrics.Norm(tensor="preds.y")},
    )
    return kd.train.Trainer(
        seed=seed,
        workdir=workdir,
        train_ds=data(shuffle=True),
        model=Net(),
        train_losses={"l2": kd.losses.L2(preds="preds.y", targets="batch.y")},
        optimizer=OPTIMIZERS[optimizer],
        num_train_steps=last,
        evals={"eval": evaluator},
        checkpointer=kd.ckpts.Checkpointer(
            save_interval_steps=1, max_to_keep=LAST + 1, best_metric_path="eval.norm"
        ),
        profiler=None,
    )


def kauldron_life(optimizer, workdir, last, seed):
    """It saves up to step `last`, and returns the state after one more update."""
    trainer = make_trainer(optimizer, workdir, last, seed)
    resumed_at = trainer.checkpointer.latest_step
    return resumed_at, tree_leaves(trainer.train()[0])


def our_life(job, optimizer, workdir, last, seed):
    trainer = make_trainer(optimizer, workdir, last, seed)
    batches = iter(trainer.train_ds)
    with job.open_manager(workdir / "checkpoints", trainer.init_state()) as manager:
        state = manager.restore_or_init(extras={"ds_iter": batches.iter}).state
        for step, batch in manager.until(last, batches):
            batch = kd.sharding.device_put(batch, trainer.sharding.batch)
            state, _ = trainer.trainstep.step(state, batch)
            scores = trainer.evals["eval"].evaluate(state, step).compute(flatten=False)
            manager.save(state, metrics={"eval": scores.metric_values})


def metrics_of(checkpoint):
    return json.loads((checkpoint / "metrics/metrics").read_text())


def take_turns(project, optimizer):
    workdir, alone = project.root / "run", project.root / "alone"
    folder = workdir / "checkpoints"
    first, second, third, fourth = TURNS
    kauldron_life(optimizer, workdir, first, 0)
    # `init` traces the factory, and Kauldron's data cannot be made under a trace.
    project.write(
        f"{optimizer}_job.py",
        "from tests.interop.real_kauldron import make_trainer\n"
        f"state = make_trainer({optimizer!r}).state_specs\n"
        "def make_state(): return state\n",
    )
    job = turns.adopt(project, f"{optimizer}_job:make_state", folder)

    our_life(job, optimizer, workdir, second, 7)
    assert kauldron_life(optimizer, workdir, third, 8)[0] == second
    our_life(job, optimizer, workdir, fourth, 9)
    resumed_at, found = kauldron_life(optimizer, workdir, LAST, 10)
    assert resumed_at == fourth
    assert_same_arrays(found, kauldron_life(optimizer, alone, LAST, 0)[1])
    print(f"{optimizer}: turns after steps {TURNS} end exact.")

    theirs, ours = folder / f"ckpt_{first}", folder / f"ckpt_{second}"
    assert not theirs.stat().st_mode & 0o007  # Kauldron shuts others out, which is no default.
    turns.assert_same_form(project, theirs, ours)
    assert metrics_of(ours) == metrics_of(alone / "checkpoints" / ours.name)
    turns.assert_roles(project, ROLES)


if __name__ == "__main__":
    os.umask(0o022)
    for optimizer in OPTIMIZERS:
        with turns.new_project() as project:
            take_turns(project, optimizer)
