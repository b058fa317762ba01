"""What a preemption costs: the age of the newest step, the restart, and a save that is not due."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import jax
import orbax.checkpoint as ocp
from flax import nnx

from benchmarks.sizes import sized
from benchmarks.states import STATES, State
from benchmarks.tables import heading, row
from benchmarks.worker import build
from generated import pretrain

SECONDS, ROUNDS = sized((12.0, 3), (0.2, 1))
START = """
from benchmarks.states import transformer
from flax import nnx
import jax, sys, time
"""
OURS = """
from generated import pretrain
with pretrain.open_manager(sys.argv[1], transformer) as manager:
    jax.block_until_ready(nnx.state(manager.restore_or_init().state))
"""
ORBAXS = """
import orbax.checkpoint as ocp
graph, abstract = nnx.split(nnx.eval_shape(transformer))
with ocp.CheckpointManager(sys.argv[1]) as manager:
    restored = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(abstract))
jax.block_until_ready(nnx.state(nnx.merge(graph, restored)))
"""


def train(folder: str, save: Callable[[int], object]) -> tuple[float, float]:
    """The mean age of the newest committed step, and the seconds of a training step."""
    product = jax.jit(lambda x: x @ x)
    matrix = jax.numpy.ones((1024, 1024))
    product(matrix).block_until_ready()
    trained_at = [time.perf_counter()]
    ages = []
    while trained_at[-1] - trained_at[0] < SECONDS:
        product(matrix).block_until_ready()
        trained_at.append(time.perf_counter())
        save(len(trained_at) - 1)
        names = os.listdir(folder) if os.path.isdir(folder) else []
        newest = max((int(name) for name in names if name.isdigit()), default=0)
        ages.append(time.perf_counter() - trained_at[newest])
    return statistics.mean(ages), (trained_at[-1] - trained_at[0]) / len(ages)


def with_schemagen(folder: str, state: State) -> tuple[float, float]:
    with pretrain.open_manager(folder, state, every="idle", keep=2) as manager:
        return train(folder, lambda step: manager.save(state, step=step))


def with_orbax(folder: str, state: State) -> tuple[float, float]:
    policy = ocp.checkpoint_managers.ContinuousCheckpointingPolicy()
    options = ocp.CheckpointManagerOptions(max_to_keep=2, save_decision_policy=policy)
    arguments = ocp.args.StandardSave(nnx.state(state))
    with ocp.CheckpointManager(folder, options=options) as manager:
        return train(folder, lambda step: manager.save(step, args=arguments))


def restart(script: str, folder: str) -> float:
    command = [sys.executable, "-c", START + script + "print(time.time())", folder]
    start = time.time()
    return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) - start


def not_due(folder: str, state: State) -> float:
    seconds = []
    with pretrain.open_manager(folder, state, every=10**9) as manager:
        for step in range(1, sized(500, 3)):
            start = time.perf_counter()
            manager.save(state, step=step)
            seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def main() -> None:
    state = build(STATES["transformer"])
    with tempfile.TemporaryDirectory() as root:
        ours, theirs = f"{root}/ours", f"{root}/theirs"
        _, alone = train(root, lambda step: None)
        trials = []
        for _ in range(ROUNDS):
            for folder in (ours, theirs):
                shutil.rmtree(folder, ignore_errors=True)
            trials.append((*with_schemagen(ours, state), *with_orbax(theirs, state)))
        age, step, orbax_age, orbax_step = map(statistics.median, zip(*trials, strict=True))
        starts = [(restart(OURS, ours), restart(ORBAXS, theirs)) for _ in range(ROUNDS)]
        passing = not_due(f"{root}/small", build(STATES["1,000 small leaves"]))
    heading("Orbax")
    row("The mean age of the newest step, saving when idle", age, orbax_age)
    row(f"A training step meanwhile, which takes {alone:.3f} s without saves", step, orbax_step)
    first, second = map(statistics.median, zip(*starts, strict=True))
    row("From the start of the process to a restored state", first, second)
    print(f"\nA save that is not due takes {1000 * passing:.2f} ms for 1,000 leaves.")


if __name__ == "__main__":
    main()
