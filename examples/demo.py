"""Kills each example's run midway, resumes it, and compares it with an uninterrupted one.

python -m examples.demo [FOLDER | gs://BUCKET/PATH | s3://BUCKET/PATH]
"""

import argparse
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable

import jax
import numpy as np

from examples import ppo, train
from generated import example
from generated import ppo as ppo_schema

STEPS, KILL_AFTER = 60, 25


def run(example: str, directory: str, kill_after: int | None = None) -> None:
    command = [sys.executable, "-m", example, directory, f"--steps={STEPS}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(f"  {line}", end="")
            if line.startswith(f"Step {kill_after}:"):
                process.kill()
                print("  Killed with SIGKILL, with a save in flight.")
                return
    if process.returncode or kill_after:
        sys.exit(f"The trainer ended unexpectedly, with exit code {process.returncode}.")


def load_transformer(directory: str) -> object:
    restored = example.restore(
        directory, train.make_state, step=STEPS, extras={"data": train.make_data()}
    )
    return example.to_checkpoint(restored.state)


def load_ppo(directory: str) -> object:
    return ppo_schema.to_checkpoint(ppo_schema.restore(directory, ppo.make_state, step=STEPS).state)


def bits(tree: object) -> dict[str, bytes]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf).tobytes() for path, leaf in leaves}


def compare(example: str, load: Callable[[str], object], root: str) -> None:
    whole, interrupted = f"{root}/{example}/whole", f"{root}/{example}/interrupted"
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


def compare_all(root: str) -> None:
    compare("examples.train", load_transformer, root)
    compare("examples.ppo", load_ppo, root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", help="where to keep the runs; default: nowhere")
    root = parser.parse_args().root
    if root is None:
        with tempfile.TemporaryDirectory() as scratch:
            compare_all(scratch)
        return
    folder = f"{root.rstrip('/')}/demo-{secrets.token_hex(4)}"  # An earlier demo's would resume.
    compare_all(folder)
    print(f"The runs are kept in {folder}.")


if __name__ == "__main__":
    main()
