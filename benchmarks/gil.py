"""For how long a background save keeps the GIL from the loop: `python -m benchmarks.gil`.

The loop sleeps for a millisecond, as if it waited for a device, and notes how late it wakes.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.peers import PEERS
from benchmarks.sizes import sized
from benchmarks.states import STATES
from benchmarks.tables import heading, row
from benchmarks.worker import build

STEP_SECONDS = 0.001
SAVES = sized(2, 1)  # After the first.


def delays(name: str) -> dict[str, float]:
    """Returns figures in milliseconds, from the end of each `save` call to its commit."""
    state = build(STATES["10,000 small leaves"])
    late: list[float] = []
    with tempfile.TemporaryDirectory() as run:
        peer = PEERS[name](run)
        peer.open(state)
        for step in range(1, 2 + SAVES):
            peer.start(state, step)
            is_committed = False
            while not is_committed:
                start = time.perf_counter()
                time.sleep(STEP_SECONDS)
                if step > 1:
                    late.append(1000 * (time.perf_counter() - start - STEP_SECONDS))
                is_committed = Path(run, str(step)).exists()
            peer.wait()
        peer.close()
    return {
        "At the 99th percentile": np.percentile(late, 99),
        "At worst": max(late),
        "In all, for one save": sum(late) / SAVES,
    }


def main() -> None:
    def measure(name: str) -> dict[str, float]:
        command = [sys.executable, "-m", __spec__.name, name]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    ours, theirs = measure("schemagen"), measure("Orbax, uncompressed")
    heading("Orbax")
    for figure in ours:
        row(f"The loop waits for the GIL. {figure}", ours[figure], theirs[figure], unit="ms")


if __name__ == "__main__":
    print(json.dumps(delays(sys.argv[1]))) if sys.argv[1:] else main()
