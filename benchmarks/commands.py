"""Times the commands that run without JAX, on a project made up for the purpose."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.spec import NNX_ANCESTRY, Role
from schemagen.schema.locks import UNNAMED, Lock, encode_locks

SCHEMA = Path(__file__).parents[1] / "schemas/pretrain.py"

COMMANDS = {
    "imports": ["-c", "from pydantic import BaseModel; import jinja2"],
    "build": ["-m", "schemagen", "build"],
    "lint": ["-m", "schemagen", "lint"],
    "breaking": ["-m", "schemagen", "breaking", "--against", "HEAD"],
}


def inventory(size: int, name: str) -> Inventory:
    def leaf(path: str, kind: str, collection: str, role: Role) -> Leaf:
        keys = tuple(path.split("/"))
        disk = (collection, *keys)
        if role is Role.STEP:
            return Leaf(keys, (), "uint32", kind, collection, role, disk)
        return Leaf(keys, (64, 64), "float32", kind, collection, role, disk)

    leaves = [leaf("optimizer/step", "nnx.OptState", "step", Role.STEP)]
    leaves.append(leaf("model/norm/mean", "nnx.BatchStat", "nnx_aux", Role.AUX))
    for number in range(size // 3):
        path = f"layers/{number // 10}/{name}{number % 10}/kernel"
        leaves.append(leaf(f"model/{path}", "nnx.Param", "params", Role.PARAMS))
        for kind in ("mu", "nu"):
            moment = f"optimizer/opt_state/0/{kind}/{path}"
            leaves.append(leaf(moment, "nnx.OptVariable", "opt_state", Role.OPT_STATE))
    return Inventory.of_plain_tree(leaves)


def make_project(root: Path, schemas: int, size: int, rename: bool = False) -> None:
    """Every lock has gained a cache since HEAD; with `rename`, every layer has a new name."""

    def write_locks(leaves: Inventory) -> None:
        for number in range(schemas):
            named = replace(leaves, schema=f"job{number}")
            lock = Lock(named, NNX_ANCESTRY, {}, "examples.train:make_state")
            (root / f"schemas/job{number}.lock").write_text(encode_locks({UNNAMED: lock}))

    (root / "schemas").mkdir(parents=True)
    for number in range(schemas):
        (root / f"schemas/job{number}.py").write_text(SCHEMA.read_text())
    write_locks(inventory(size, "dense"))
    identity = ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "baseline"]):
        subprocess.run(["git", *identity, *command], cwd=root, check=True, capture_output=True)
    changed = inventory(size, "linear" if rename else "dense")
    cache = Leaf(("model", "cache"), (8,), "float32", "nnx.Cache", "caches", Role.EPHEMERAL)
    write_locks(replace(changed, leaves=(*changed.leaves, cache)))


def time_command(root: Path, name: str, exit_code: int = 0) -> float:
    start = time.perf_counter()
    result = subprocess.run([sys.executable, *COMMANDS[name]], cwd=root, capture_output=True)
    if result.returncode != exit_code:
        raise RuntimeError(
            f"{name} exited with {result.returncode}: {result.stdout + result.stderr!r}"
        )
    return time.perf_counter() - start
