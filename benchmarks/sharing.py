"""`copy` beside `cp -r` with a sync, and the memory of `copy` and `average`.

python -m benchmarks.sharing [--gigabytes 10]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.sizes import sized
from benchmarks.tables import heading, row
from benchmarks.worker import Result, measure
from schemagen import average, copy
from tests.support.project import generate

LEAVES_IN_A_GIGABYTE, SHAPE = sized((60, (2048, 2048)), (2, (8, 8)))
MANY_LEAVES = sized(8000, 3)
LIMIT = 512  # MiB


def copy_plainly(run: Path, out: Path) -> None:
    subprocess.run(["cp", "-r", "--reflink=never", run / "2", out], check=True)
    os.sync()


WORK = {
    "copy": copy,
    "cp": copy_plainly,
    "average": lambda run, out: average(run, out, last=2),
}


def work(name: str, run: Path, out: Path) -> Result:
    jax.devices()  # Starting the backend counts among the imports.
    return measure(("seconds", lambda: WORK[name](run, out)))


def write_run(run: Path, gigabytes: int) -> None:
    """Every leaf is the same array, so that writing ten gigabytes needs no more memory than one."""
    job = generate('params: Params = Params(under="weights")')
    for step in (1, 2):
        array = np.random.default_rng(step).standard_normal(SHAPE, np.float32)
        job.save(run, {"weights": [array] * (LEAVES_IN_A_GIGABYTE * gigabytes)}, step=step)


def compare(folder: Path, gigabytes: int, rounds: int) -> None:
    run, out = folder / "run", folder / "out"
    write_run(run, gigabytes)
    samples: dict[str, list[Result]] = {name: [] for name in WORK}
    for _ in range(rounds):
        for name in WORK:
            os.sync()
            worker = ["-m", "benchmarks.sharing", "--worker", name, str(run), str(out)]
            done = subprocess.run([sys.executable, *worker], stdout=subprocess.PIPE, check=True)
            samples[name].append(json.loads(done.stdout))
            shutil.rmtree(out)

    def median(name: str, figure: str) -> float:
        return statistics.median(result[figure] for result in samples[name])

    heading("Compared with")
    plain = median("cp", "seconds")
    for name in ("copy", "average"):
        row(
            f"`{name}` of {gigabytes} GB, against `cp -r` and a sync",
            median(name, "seconds"),
            plain,
        )
        row(f"Its memory, against {LIMIT} MiB", median(name, "memory"), LIMIT, unit="MiB")


def compare_frozen(folder: Path, rounds: int) -> None:
    """All leaves have one shape, so only their checksums tell them apart."""
    values = np.random.default_rng(0).standard_normal((MANY_LEAVES, 8), np.float32)
    state = {"weights": list(values), "head": np.ones(8)}
    seconds: dict[str, list[float]] = {"Frozen": [], "Params": []}
    for role in seconds:
        job = generate(
            f'all: {role} = {role}(under="weights")\nhead: Params = Params(under="head")'
        )
        for step in (1, 2):  # The second has only the checksums of what is Frozen.
            job.save(folder / role, state, step=step)
    for number in range(rounds):
        for role, times in seconds.items():
            times.append(work("copy", folder / role, folder / f"{role}{number}")["seconds"])
    medians = map(statistics.median, seconds.values())
    row(f"`copy` of {MANY_LEAVES:,} `Frozen` leaves, against as many `Params`", *medians)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument("--worker", nargs=3, metavar=("WORK", "RUN", "OUT"), help="one measurement")
    args = parser.parse_args()
    if args.worker:
        name, run, out = args.worker
        print(json.dumps(work(name, Path(run), Path(out))))
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), args.gigabytes, args.rounds)
            compare_frozen(Path(folder), args.rounds)
