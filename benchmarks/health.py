"""What statistics add to a save, and how long `health` takes: `python -m benchmarks.health`."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
from unittest import mock

import numpy as np

from benchmarks.sizes import sized
from benchmarks.states import STATES
from benchmarks.tables import heading, row
from benchmarks.worker import build, measure
from generated import pretrain
from schemagen.arrays import magnitudes
from schemagen.checkpoint import statistics_log
from schemagen.storage.run import Run
from tests.support.project import generate

ROUNDS = sized(15, 1)
SAVES, LEAVES = sized(1000, 3), sized(1000, 3)


def without_statistics() -> contextlib.ExitStack:
    patches = contextlib.ExitStack()
    nothing = magnitudes.Magnitudes()
    patches.enter_context(mock.patch.object(magnitudes, "measure", lambda piece: nothing))
    patches.enter_context(mock.patch.object(statistics_log, "write"))
    return patches


def cost_of_statistics(name: str) -> None:
    """One manager saves with and without them in turn."""
    state = build(STATES[name])
    seconds: dict[bool, list[float]] = {True: [], False: []}
    with tempfile.TemporaryDirectory() as run, pretrain.open_manager(run, state) as manager:

        def save(step: int) -> None:
            manager.save(state, step=step)
            manager.wait()

        save(0)
        for step in range(1, 2 * ROUNDS + 1):
            has_statistics = step % 4 < 2
            with contextlib.nullcontext() if has_statistics else without_statistics():
                seconds[has_statistics].append(measure(("all", lambda n=step: save(n)))["all"])
            (Run(run).place / str(step - 1)).remove()
    row(f"A save: {name}", *map(statistics.median, seconds.values()))


def time_health() -> float:
    """The statistics come from real saves, which take a few minutes."""
    values = np.random.default_rng(0).standard_normal((LEAVES, 4, 4), np.float32)
    module = generate('params: Params = Params(under="model")')
    with tempfile.TemporaryDirectory() as run:
        with module.open_manager(run, {"model": list(values)}, keep=1) as manager:
            for step in range(1, SAVES + 1):
                manager.save({"model": list(values * (1 + step / SAVES))}, step=step)
        command = [sys.executable, "-m", "schemagen", "health", run]
        trials = [measure(("all", lambda: subprocess.check_output(command))) for _ in range(3)]
    return statistics.median(trial["all"] for trial in trials)


if __name__ == "__main__":
    heading("Without statistics")
    for name in ("1,000 small leaves", "transformer", "1 GB, 60 leaves"):
        cost_of_statistics(name)
    print(f"\n`health` takes {time_health():.2f} s for {SAVES:,} saves of {LEAVES:,} leaves.")
