"""Measures schemagen beside its peers, alternating, and prints medians against the targets."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import chart, commands

BIG, TENTH = "1 GB, 60 leaves", "100 MB, 60 leaves"
FEW, MANY = "1,000 small leaves", "10,000 small leaves"
ADAM, TRANSFORMER = "Adam, 1 GB", "transformer"

PEERS = {
    BIG: ("schemagen", "orbax", "function", "compressed", "raw"),
    TRANSFORMER: ("schemagen", "orbax", "function", "compressed", "raw"),
    FEW: ("schemagen", "orbax"),
    MANY: ("schemagen", "orbax"),
    TENTH: ("schemagen",),
    ADAM: ("schemagen",),
}

samples: dict[tuple[str, ...], list[float]] = defaultdict(list)


def median(*key: str) -> float:
    return statistics.median(samples[key])


def run_worker(work: str, peer: str, state: str, directory: Path) -> None:
    command = [sys.executable, "-m", "benchmarks.worker", work, peer, state, str(directory)]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    for figure, value in json.loads(result.stdout).items():
        samples[state, peer, work, figure].append(value)


def measure_checkpoints(root: Path, rounds: int) -> None:
    for number in range(rounds):
        for state, peers in PEERS.items():
            print(f"Round {number + 1}: {state}", file=sys.stderr)
            for peer in peers[:: -1 if number % 2 else 1]:
                directory = root / "checkpoint"
                run_worker("save", peer, state, directory)
                size = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
                samples[state, peer, "size"].append(size / 1e6)
                run_worker("restore", peer, state, directory)
                if state == ADAM:
                    run_worker("only", peer, state, directory)
                if peer == "schemagen" and state in (FEW, MANY) and number == 0:
                    run_worker("idle", peer, state, directory)
                shutil.rmtree(directory)


def measure_commands(root: Path, rounds: int) -> None:
    projects = {"ten": (10, 1_000), "10,000": (1, 10_000), "100,000": (1, 100_000)}
    for name, (schemas, size) in projects.items():
        commands.make_project(root / name, schemas, size)
        commands.make_project(root / f"{name} renamed", schemas, size, rename=True)
        for _ in range(3 * rounds if name == "ten" else rounds):
            for command in commands.COMMANDS:
                samples[name, command].append(commands.time_command(root / name, command))
            seconds = commands.time_command(root / f"{name} renamed", "breaking", exit_code=1)
            samples[name, "suggest"].append(seconds)


def row(work: str, ours: float, reference: float, limit: float, unit: str = "s") -> None:
    ratio, verdict = ours / reference, "yes" if ours <= limit * reference else "**no**"
    digits = 3 if unit == "s" and reference < 1 else 2 if unit == "s" else 0
    figures = f"{ours:.{digits}f} {unit} | {reference:.{digits}f} {unit}"
    print(f"| {work} | {figures} | {ratio:.2f} | {limit:g} | {verdict} |")


def heading(reference: str) -> None:
    print(f"\n| Work | schemagen | {reference} | Ratio | Target | Met |\n|---|--:|--:|--:|--:|---|")


def report_checkpoints() -> None:
    def pair(state: str, *key: str) -> tuple[float, float]:
        return median(state, "schemagen", *key), median(state, "orbax", *key)

    compared = (BIG, TRANSFORMER, FEW, MANY)
    heading("Orbax")
    for state in compared:
        for work in ("save", "restore"):
            limit = 0.75 if state == BIG else 1.1
            row(f"{work.capitalize()}: {state}", *pair(state, work, "seconds"), limit)
    for state in compared:
        row(f"Peak memory of a restore: {state}", *pair(state, "restore", "memory"), 1.1, "MiB")

    heading("Allowed")
    for state in compared:
        for which, label in (("", "first"), ("later ", "second")):
            if samples[state, "orbax", "save", f"{which}blocked"]:
                ours, orbax = pair(state, "save", f"{which}blocked")
                allowed = orbax + 0.05 * median(state, "schemagen", "save", f"{which}seconds")
                row(f"The {label} `save` blocks: {state} (Orbax: {orbax:.3f} s)", ours, allowed, 1)
    for state in (FEW, MANY):
        row(
            f"`save`, not due: {state}",
            1e6 * median(state, "schemagen", "idle", "seconds"),
            100,
            1,
            "µs",
        )

    heading("Compared with")
    only, full = (median(ADAM, "schemagen", work, "seconds") for work in ("only", "restore"))
    row('`only=["params"]`, against the full restore', only, full, 0.5)
    for what, large, small in (("bytes", BIG, TENTH), ("leaves", MANY, FEW)):
        for work in ("save", "restore"):
            for figure, name, unit in (("seconds", "time", "s"), ("memory", "memory", "MiB")):
                sizes = (median(state, "schemagen", work, figure) for state in (large, small))
                row(f"Ten times the {what}: {work} {name}", *sizes, 12, unit)

    print("\n| State | Writer | Save | Restore | Size |\n|---|---|--:|--:|--:|")
    for state in (BIG, TRANSFORMER):
        for peer in PEERS[state]:
            size = median(state, peer, "size")
            times = " | ".join(
                f"{median(state, peer, w, 'seconds'):.2f} s" for w in ("save", "restore")
            )
            print(f"| {state} | {chart.LABELS[peer]} | {times} | {size:.0f} MB |")


def report_commands() -> None:
    heading("Compared with")
    allowed = 1.5 * median("ten", "imports") + 0.2
    for command in ("build", "lint", "breaking"):
        row(
            f"`{command}`: 10 schemas of 1,000 leaves, against the allowance",
            median("ten", command),
            allowed,
            1,
        )
    for command, label in (
        ("lint", "`lint`"),
        ("breaking", "`breaking`"),
        ("suggest", "`breaking`, all renamed"),
    ):
        row(
            f"{label}: 100,000 leaves, against 10,000",
            median("100,000", command),
            median("10,000", command),
            12,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--part", choices=("checkpoints", "commands"), help="default: both")
    parser.add_argument("--chart", type=Path, help="write an SVG chart there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        if arguments.part != "commands":
            measure_checkpoints(Path(root), arguments.rounds)
            report_checkpoints()
        if arguments.part != "checkpoints":
            measure_commands(Path(root), arguments.rounds)
            report_commands()
    if arguments.chart and arguments.part != "commands":
        ratios = {
            f"{work.capitalize()}: {state}": median(state, "schemagen", work, "seconds")
            / median(state, "orbax", work, "seconds")
            for work in ("save", "restore")
            for state in (BIG, TRANSFORMER, FEW, MANY)
        }
        arguments.chart.write_text(chart.draw(ratios))


if __name__ == "__main__":
    main()
