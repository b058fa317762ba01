"""Times the readers that need no JAX against importing it: `python -m benchmarks.readers`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import heading, row

SAVE = """
from examples.train import make_state
from generated import pretrain
import sys
state = make_state()
for step in range(10):
    pretrain.save(sys.argv[1], state, step=step)
"""
IMPORT_JAX = ["-c", "import jax"]
READERS = {
    "`show`": ["-m", "schemagen", "show", "run"],
    "`steps`": ["-c", "import schemagen; schemagen.steps('run')"],
    "`diff`": ["-m", "schemagen", "diff", "run/1", "run/2"],
}


def time_process(root: Path, arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=root, check=True, capture_output=True)
    return time.perf_counter() - start


def report_readers(root: Path, rounds: int) -> None:
    repository = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", SAVE, root / "run"], cwd=repository, check=True)
    heading("`import jax`")
    for name, arguments in READERS.items():
        ours = []
        reference = []
        for _ in range(rounds):
            ours.append(time_process(root, arguments))
            reference.append(time_process(root, IMPORT_JAX))
        row(f"{name} on a run of 10 steps", statistics.median(ours), statistics.median(reference))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        report_readers(Path(folder), rounds=5)
