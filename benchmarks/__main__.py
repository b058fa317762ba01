"""Measures schemagen beside its peers, alternating, and prints medians and their ratios."""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import chart, commands, readers
from benchmarks.sizes import IS_TINY, sized
from benchmarks.tables import heading, row

BIG, TENTH = "1 GB, 60 leaves", "100 MB, 60 leaves"
FEW, MANY = "1,000 small leaves", "10,000 small leaves"
ADAM, TRANSFORMER = "Adam, 1 GB", "transformer"

BUCKET = "transformer in a bucket"
S3 = "transformer on S3"

OURS, COMPRESSED = "schemagen", "schemagen, compressed"
ORBAX, UNCOMPRESSED = "Orbax", "Orbax, uncompressed"

PEERS = {
    FEW: (OURS, ORBAX, UNCOMPRESSED),
    MANY: (OURS, ORBAX, UNCOMPRESSED),
    TRANSFORMER: (OURS, ORBAX, UNCOMPRESSED, "safetensors", COMPRESSED),
    BIG: (OURS, ORBAX, UNCOMPRESSED, "safetensors"),
    BUCKET: (OURS, ORBAX, UNCOMPRESSED),
    S3: (OURS, "boto3"),
    TENTH: (OURS,),
    ADAM: (OURS,),
}
if IS_TINY:  # Each peer and each work once. The buckets have tests of their own.
    PEERS = {TRANSFORMER: PEERS[TRANSFORMER], ADAM: (OURS,)}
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
            samples[*key, work.replace("abstract", "restore"), figure].append(value)


def measure_on_disk(state: str, peer: str, directory: Path) -> None:
    for work in ["save", "restore", *["only"] * (state == ADAM)]:
        record(
            [sys.executable, "-m", "benchmarks.worker", work, peer, state, str(directory)],
            state,
            peer,
        )
        if work == "save":
            size = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
            samples[state, peer, "save", "size"].append(size / 1e6)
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
    for name, full in projects.items():
        schemas, size = sized(full, (1, 9))
        commands.make_project(root / name, schemas, size)
        commands.make_project(root / f"{name} renamed", schemas, size, rename=True)
        for _ in range(sized(3, 1) * rounds if name == "ten" else rounds):
            for command in commands.COMMANDS:
                samples[name, command].append(commands.time_command(root / name, command))
            seconds = commands.time_command(root / f"{name} renamed", "breaking", exit_code=1)
            samples[name, "suggest"].append(seconds)


def is_measured(*key: str) -> bool:
    return key in samples


def report_times(work: str) -> None:
    """Prints each peer's time and its ratio to ours, in fresh and in warm processes."""
    columns = (ORBAX, UNCOMPRESSED, "safetensors", "boto3", COMPRESSED)
    print(f"\n| {work.capitalize()} | Process | schemagen | {' | '.join(columns)} |")
    print(f"|---|---|{'--:|' * (1 + len(columns))}")
    for state in PEERS:
        for process, figure in (("fresh", "seconds"), ("warm", "warm seconds")):
            if not is_measured(state, OURS, work, figure):
                continue
            ours = median(state, OURS, work, figure)
            cells = dict.fromkeys(columns, "")
            for peer in set(columns).intersection(PEERS[state]):
                theirs = median(state, peer, work, figure)
                cells[peer] = f"{theirs:.2f} s ({ours / theirs:.2f})"
            print(f"| {state} | {process} | {ours:.2f} s | {' | '.join(cells.values())} |")


def report_checkpoints() -> None:
    def compare(label: str, ours: tuple[str, ...], other: tuple[str, ...], unit: str) -> None:
        if is_measured(*ours) and is_measured(*other):
            row(label, median(*ours), median(*other), unit=unit)

    report_times("save")
    report_times("restore")
    figures = [
        ("A later `save` blocks", "save", "warm blocked", "s"),
        ("Memory of a save", "save", "memory", "MiB"),
        ("Memory of a restore", "restore", "memory", "MiB"),
    ]
    for peer in (ORBAX, UNCOMPRESSED):
        heading(peer)
        for (label, *key, unit), state in itertools.product(figures, (FEW, TRANSFORMER, BIG)):
            compare(f"{label}: {state}", (state, OURS, *key), (state, peer, *key), unit)

    heading("Compared with")
    sizes = [(TRANSFORMER, peer, "save", "size") for peer in (COMPRESSED, OURS)]
    compare("The size with `compress=True`, against without", *sizes, "MB")
    times = [(ADAM, OURS, work, "seconds") for work in ("only", "restore")]
    compare('`only=["params"]`, against the full restore', *times, "s")
    for what, large, small in (("bytes", BIG, TENTH), ("leaves", MANY, FEW)):
        for work in ("save", "restore"):
            for figure, unit in (("seconds", "s"), ("memory", "MiB")):
                keys = [(state, OURS, work, figure) for state in (large, small)]
                compare(f"Ten times the {what}: {work}, {figure}", *keys, unit)


def ratios() -> dict[str, list[float]]:
    """Our time in a fresh process, as a fraction of Orbax's with and without compression."""
    found = {}
    for work, state in itertools.product(("save", "restore"), PEERS):
        if is_measured(state, ORBAX, work, "seconds"):
            ours, *theirs = (median(state, x, work, "seconds") for x in (OURS, ORBAX, UNCOMPRESSED))
            found[f"{work.capitalize()}: {state}"] = [ours / each for each in theirs]
    return found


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
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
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
    with tempfile.TemporaryDirectory() as root:
        if arguments.part != "commands":
            measure_checkpoints(Path(root), arguments.rounds, arguments.only or list(PEERS))
            report_checkpoints()
        if arguments.part != "checkpoints" and not arguments.only:
            measure_commands(Path(root), arguments.rounds)
            report_commands()
            readers.report_readers(Path(root), sized(3, 1) * arguments.rounds)
    if arguments.chart and ratios():
        arguments.chart.write_text(chart.draw(ratios()))


if __name__ == "__main__":
    main()
