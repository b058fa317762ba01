"""Kills a training run midway, resumes it, and compares it with one that was never interrupted."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from examples.train import make_data, make_state
from generated import pretrain

STEPS, KILL_AFTER = 60, 25


def train(directory: Path, kill_after: int | None = None) -> None:
    command = [sys.executable, "-m", "examples.train", str(directory), f"--steps={STEPS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"  {line}", end="")
            if line.startswith(f"Step {kill_after}:"):
                process.kill()
                print("  Killed with SIGKILL, with a save in flight.")
                return
    if process.returncode or kill_after:
        sys.exit(f"The trainer ended unexpectedly, with exit code {process.returncode}.")


def saved_leaves(directory: Path) -> dict[str, bytes]:
    restored = pretrain.restore(directory, make_state, step=STEPS, extras={"data": make_data()})
    leaves = jax.tree.leaves_with_path(pretrain.to_checkpoint(restored.state))
    return {jax.tree_util.keystr(path): np.asarray(leaf).tobytes() for path, leaf in leaves}


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        whole, interrupted = Path(root, "whole"), Path(root, "interrupted")
        print("An uninterrupted run:")
        train(whole)
        print("A run that is killed:")
        train(interrupted, KILL_AFTER)
        print("The same command again:")
        train(interrupted)
        expected, actual = saved_leaves(whole), saved_leaves(interrupted)
    if differing := [path for path in expected if expected[path] != actual[path]]:
        sys.exit(f"{len(differing)} leaves differ, such as {differing[0]}.")
    print(f"All {len(expected)} saved leaves equal the uninterrupted run's, bit for bit.")


if __name__ == "__main__":
    main()
