"""Saves and restores in a bucket: `tests/bucket/run python -m benchmarks.bucket PEER STATE`."""

import json
import subprocess
import sys

from tests.support.bucket import control

LATENCY = 0.03

if __name__ == "__main__":
    control("latency", seconds=LATENCY)  # Fails outside the emulator, before gs:// is opened.
    results = {}
    for work in ("save", "restore"):
        command = [sys.executable, "-m", "benchmarks.worker", work, *sys.argv[1:], "gs://bkt/run"]
        results |= json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(json.dumps(results))
