"""What tiers and a long run cost: `tests/bucket/run python -m benchmarks.life`."""

import statistics
import tempfile
import time
from typing import Any

import orbax.checkpoint as ocp
from flax import nnx

from benchmarks.sizes import sized
from benchmarks.states import arrays
from generated import pretrain
from schemagen.storage.files import locate
from schemagen.threads import map_ahead
from tests.support.bucket import control
from tests.support.processes import run_hosts

STATE = arrays(100, (32, 32))(0)
SAVES = sized(4, 1)
LENGTHS = (5, sized(1000, 6))  # Of a short and a long run.


def requests() -> int:
    return int(control("counts")["total"])


def fill(run: str, steps: int) -> None:
    """With one real step, and the files by which a manager knows the others."""
    pretrain.save(run, STATE, step=SAVES + 1)
    names = ("_CHECKPOINT_METADATA", "commit_success.txt")
    files = {name: (locate(run) / str(SAVES + 1) / name).require() for name in names}
    others = [step for step in range(1, steps + 1) if step != SAVES + 1]
    list(map_ahead(lambda step: (locate(run) / str(step)).write(files), others, 4))


def time_saves(run: str, steps: int) -> tuple[float, float]:
    """Seconds and requests for a save that also deletes a step."""
    samples = []
    with pretrain.open_manager(run, STATE, keep=steps) as manager:
        for step in range(steps + 1, steps + 1 + SAVES):
            before, start = requests(), time.perf_counter()
            manager.save(STATE, step=step)
            manager.wait()
            samples.append((time.perf_counter() - start, requests() - before))
    seconds, counts = map(statistics.median, zip(*samples, strict=True))
    return seconds, counts


def long_runs(root: str) -> None:
    """Both runs are filled first, since the emulator slows down with every object that it holds."""
    for steps in LENGTHS:
        fill(f"{root}/{steps}", steps)
    for steps in LENGTHS:
        seconds, count = time_saves(f"{root}/{steps}", steps)
        print(f"A save at {steps} steps in {root}: {seconds:.3f} s, {count:g} requests")


def awaited(manager: Any, save: Any, wait: Any) -> int:
    """Requests that have begun when a second `save` returns. The latency holds the rest back."""
    with manager:
        save(1)
        wait()
        control("latency", seconds=sized(0.1, 0.001))
        before = requests()
        save(2)
        begun = requests() - before
        control("clear")
    return begun


def local_saves() -> None:
    """Two hosts, and a bucket that takes 0.2 s over each request."""
    control("latency", seconds=sized(0.2, 0))
    with tempfile.TemporaryDirectory() as disk:
        seconds = run_hosts("timed_tiers", "gs://bkt/tiers", disk)[1]
    control("clear")
    print(
        f"Three local saves have started {seconds['local']:.2f} s after a save to a slow bucket, "
        f"which takes {seconds['persistent']:.2f} s."
    )


def main() -> None:
    control("reset")  # Fails outside the emulator, before gs:// is opened.
    local_saves()
    with tempfile.TemporaryDirectory() as disk:
        long_runs(disk)
    long_runs("gs://bkt")
    ours, orbax = pretrain.open_manager("gs://bkt/a", STATE), ocp.CheckpointManager("gs://bkt/b")
    tree = ocp.args.StandardSave(nnx.state(STATE))
    mine = awaited(ours, lambda step: ours.save(STATE, step=step), ours.wait)
    theirs = awaited(orbax, lambda step: orbax.save(step, args=tree), orbax.wait_until_finished)
    print(f"The loop waits for {mine} requests, and for {theirs} with Orbax.")


if __name__ == "__main__":
    main()
