"""Prints the oldest versions that pyproject.toml allows of the storage libraries and the extras."""

import tomllib
from pathlib import Path

STORAGE = ("orbax-checkpoint", "tensorstore")
# Those that must match the oldest boto3.
WITH_BOTO3 = ["botocore==1.36.0", "s3transfer==0.11.0"]
# The oldest huggingface-hub needs these, and the pinned one does not.
WITH_HUB = ["httpx==0.28.1", "httpcore==1.0.9", "h11==0.16.0"]

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    floors = [line for line in project["dependencies"] if line.startswith(STORAGE)]
    for extra, lines in project["optional-dependencies"].items():
        floors += lines if extra != "dev" else []
    print(*(line.replace(">=", "==") for line in floors), *WITH_BOTO3, *WITH_HUB)
