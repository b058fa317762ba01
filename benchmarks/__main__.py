"""Measures schemagen beside its peers, alternating, and prints medians and their ratios."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import chart, commands, readers
from benchmarks.tables import heading, row

BIG, TENTH = "1 GB, 60 leaves", "100 MB, 60 leaves"
FEW, MANY = "1,000 small leaves", "10,000 small leaves"
ADAM, TRANSFORMER = "Adam, 1 GB", "transformer"

BUCKET = "transformer in a bucket"
S3 = "transformer on S3"

PEERS = {
    BIG: ("schemagen", "orbax", "raw"),
    TRANSFORMER: ("schemagen", "orbax", "compressed", "raw"),
    BUCKET: ("schemagen", "compressed", "orbax"),
    S3: ("schemagen", "boto3"),
    FEW: ("schemagen", "orbax"),
    MANY: ("schemagen", "orbax"),
    TENTH: ("schemagen",),
    ADAM: ("schemagen",),
}
ONCE = (MANY, TENTH, ADAM)  # Orbax takes two minutes over the first; the others show growth.
RUNNERS = Path(__file__).parents[1] / "tests/bucket"
SERVERS = {BUCKET: [str(RUNNERS / "run")], S3: [str(RUNNERS / "run-s3"), "weed"]}

samples: dict[tuple[str, ...], list[float]] = defaultdict(list)


def median(*key: str) -> float:
    return statistics.median(samples[key])


def record(command: list[str], *key: str) -> None:
    """The command prints one JSON object for each work, by name."""
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    for work, figures in json.loads(output).items():
        for figure, value in figures.items():
            samples[*key, work, figure].append(value)


def measure_on_disk(state: str, peer: str, directory: Path) -> None:
    works = ["save", "restore", *["only"] * (state == ADAM)]
    works += ["again"] * (state == BIG and peer != "raw")
    for work in works:
        record(
            [sys.executable, "-m", "benchmarks.worker", work, peer, state, str(directory)],
            state,
            peer,
        )
        if work == "save":
            size = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
            samples[state, peer, "size"].append(size / 1e6)
    shutil.rmtree(directory)


def measure_checkpoints(root: Path, rounds: int, states: list[str]) -> None:
    for number in range(rounds):
        for state in states:
            peers = PEERS[state]
            if number and state in ONCE:
                continue
            print(f"Round {number + 1}: {state}", file=sys.stderr)
            for peer in peers[:: -1 if number % 2 else 1]:
                if state in SERVERS:
                    command = [*SERVERS[state], sys.executable, "-m", "benchmarks.bucket"]
                    record([*command, peer, TRANSFORMER], state, peer)
                else:
                    measure_on_disk(state, peer, root / "checkpoint")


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


def ratios() -> dict[str, tuple[float, float]]:
    """Seconds, ours and Orbax's."""

    def pair(state: str, *key: str) -> tuple[float, float]:
        return median(state, "schemagen", *key), median(state, "orbax", *key)

    times = {
        f"{work.capitalize()}: {state}": pair(state, work, "seconds")
        for work in ("save", "restore")
        for state in (FEW, MANY, TRANSFORMER, BIG, BUCKET)
    }
    return times | {f"Restore again: {BIG}": pair(BIG, "again", "seconds")}


def report_checkpoints() -> None:
    def both(state: str, *key: str) -> list[float]:
        return [median(state, peer, *key) for peer in ("schemagen", "orbax")]

    heading("Orbax")
    for work, times in ratios().items():
        row(work, *times)
    heading("Orbax")
    for state in (FEW, TRANSFORMER, BIG):
        for which, label in (("", "First"), ("later ", "Second")):
            row(f"{label} `save` blocks: {state}", *both(state, "save", f"{which}blocked"))
    heading("Orbax")
    for work in ("save", "restore"):
        for state in (FEW, MANY, TRANSFORMER, BIG):
            row(f"Memory of a {work}: {state}", *both(state, work, "memory"), unit="MiB")

    heading("Compared with")
    only, full = (median(ADAM, "schemagen", work, "seconds") for work in ("only", "restore"))
    row('`only=["params"]`, against the full restore', only, full)
    for what, large, small in (("bytes", BIG, TENTH), ("leaves", MANY, FEW)):
        for work in ("save", "restore"):
            for figure, name, unit in (("seconds", "time", "s"), ("memory", "memory", "MiB")):
                sizes = (median(state, "schemagen", work, figure) for state in (large, small))
                row(f"Ten times the {what}: {work} {name}", *sizes, unit=unit)

    report_writers([BIG, TRANSFORMER, BUCKET, S3])


def report_writers(states: list[str]) -> None:
    print("\n| State | Writer | Save | Range | Restore | Size |\n|---|---|--:|--:|--:|--:|")
    for state in states:
        for peer in PEERS[state]:
            size = "" if state in SERVERS else f"{median(state, peer, 'size'):.0f} MB"
            works = ("save", "abstract" if state == S3 else "restore")
            save, restore = (median(state, peer, work, "seconds") for work in works)
            saves = samples[state, peer, "save", "seconds"]
            times = f"{save:.2f} s | {min(saves):.2f} to {max(saves):.2f} s | {restore:.2f} s"
            print(f"| {state} | {chart.LABELS[peer]} | {times} | {size} |")


def report_commands() -> None:
    heading("Compared with")
    for command in ("build", "lint", "breaking"):
        work = f"`{command}`: 10 schemas of 1,000 leaves, against importing Pydantic and Jinja2"
        row(work, median("ten", command), median("ten", "imports"))
    labels = {"lint": "`lint`", "breaking": "`breaking`", "suggest": "`breaking`, all renamed"}
    for command, label in labels.items():
        times = (median(size, command) for size in ("100,000", "10,000"))
        row(f"{label}: 100,000 leaves, against 10,000", *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only",
        action="append",
        choices=PEERS,
        metavar="NAME",
        help=f"save and restore only this state; may be repeated. One of: {'; '.join(PEERS)}",
    )
    parser.add_argument("--part", choices=("checkpoints", "commands"), help="default: both")
    parser.add_argument("--chart", type=Path, help="write an SVG chart there")
    arguments = parser.parse_args()
    if arguments.only and (arguments.chart or arguments.part):
        parser.error("--only goes with neither --chart nor --part")
    with tempfile.TemporaryDirectory() as root:
        if arguments.only:
            measure_checkpoints(Path(root), arguments.rounds, arguments.only)
            report_writers(arguments.only)
            return
        if arguments.part != "commands":
            measure_checkpoints(Path(root), arguments.rounds, list(PEERS))
            report_checkpoints()
        if arguments.part != "checkpoints":
            measure_commands(Path(root), arguments.rounds)
            report_commands()
            readers.report_readers(Path(root), 3 * arguments.rounds)
    if arguments.chart and arguments.part != "commands":
        arguments.chart.write_text(chart.draw({k: a / b for k, (a, b) in ratios().items()}))


if __name__ == "__main__":
    main()
