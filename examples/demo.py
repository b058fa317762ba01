"""Kills each example's run midway, resumes it, and compares it with an uninterrupted one."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from examples import ppo, train
from generated import ppo as ppo_schema
from generated import pretrain

STEPS, KILL_AFTER = 60, 25


def run(example: str, directory: Path, kill_after: int | None = None) -> None:
    command = [sys.executable, "-m", example, str(directory), f"--steps={STEPS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"  {line}", end="")
            if line.startswith(f"Step {kill_after}:"):
                process.kill()
                print("  Killed with SIGKILL, with a save in flight.")
                return
    if process.returncode or kill_after:
        sys.exit(f"The trainer ended unexpectedly, with exit code {process.returncode}.")


def load_transformer(directory: Path) -> object:
    restored = pretrain.restore(
        directory, train.make_state, step=STEPS, extras={"data": train.make_data()}
    )
    return pretrain.to_checkpoint(restored.state)


def load_ppo(directory: Path) -> object:
    return ppo_schema.to_checkpoint(ppo_schema.restore(directory, ppo.make_state, step=STEPS).state)


def bits(tree: object) -> dict[str, bytes]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf).tobytes() for path, leaf in leaves}


def compare(example: str, load: Callable[[Path], object]) -> None:
    with tempfile.TemporaryDirectory() as root:
        whole, interrupted = Path(root, "whole"), Path(root, "interrupted")
        print(f"An uninterrupted run of {example}:")
        run(example, whole)
        print("A run that is killed:")
        run(example, interrupted, KILL_AFTER)
        print("The same command again:")
        run(example, interrupted)
        expected, actual = bits(load(whole)), bits(load(interrupted))
    if differing := [path for path in expected if expected[path] != actual[path]]:
        sys.exit(f"{len(differing)} leaves differ, such as {differing[0]}.")
    print(f"All {len(expected)} saved leaves equal the uninterrupted run's, bit for bit.")


if __name__ == "__main__":
    compare("examples.train", load_transformer)
    compare("examples.ppo", load_ppo)
