"""Saves and restores in a bucket: `tests/bucket/run python -m benchmarks.bucket PEER STATE`.

Under `tests/bucket/run-s3`, the bucket is an s3:// one.
"""

import json
import subprocess
import sys

from benchmarks.sizes import sized
from tests.support.bucket import IS_S3, URL, control

LATENCY = sized(0.03, 0)

if __name__ == "__main__":
    control("latency", seconds=LATENCY)  # Fails outside the emulator, before a bucket is opened.
    results = {}
    for work in ("save", "abstract" if IS_S3 else "restore"):
        command = [sys.executable, "-m", "benchmarks.worker", work, *sys.argv[1:], f"{URL}/run"]
        results |= json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    print(json.dumps(results))
