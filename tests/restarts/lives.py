"""The two lives of a job: `python -m tests.restarts.lives first|second KIND`, in its project.

The first trains a run for each kind of config. The second restarts a copy of each run after each
change, and prints what came of it.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import schemagen
from tests.restarts import states
from tests.support.project import Project
from tests.support.states import to_numpy

VALUES = {"lr": 0.1, "decay": 0.01, "data": "https://host/c4?split=train", "log_every": 5, "hf_token": "hf_old"}  # fmt: skip


@dataclasses.dataclass
class Change:
    values: dict = dataclasses.field(default_factory=lambda: VALUES)
    code: dict = dataclasses.field(default_factory=dict)
    flags: contextlib.AbstractContextManager | None = None
    root_class: str = "Config"


HARMLESS = {
    "nothing": lambda: Change(),
    "the order of the keys": lambda: Change(dict(reversed(VALUES.items()))),
    "a new key": lambda: Change(VALUES | {"clip": 1.0}),
    "a key that may change": lambda: Change(VALUES | {"log_every": 1}),
    "a rotated token": lambda: Change(VALUES | {"hf_token": "hf_new"}),
    "renamed classes": lambda: Change(code={"class_name": "Network"}, root_class="Settings"),
}
REAL = {
    "a rate": lambda: Change(VALUES | {"lr": 0.2}),
    "a key that is gone": lambda: Change({k: x for k, x in VALUES.items() if k != "decay"}),
    "a query": lambda: Change(VALUES | {"data": "https://host/c4?split=test"}),
    "a flag of JAX": lambda: Change(flags=jax.default_matmul_precision("bfloat16")),
    "the optimizer": lambda: Change(code={"optimizer": "adabelief"}),
    "the width": lambda: Change(code={"width": 2}),
}


def with_argparse(change, main):
    parser = argparse.ArgumentParser()
    for name, value in change.values.items():
        parser.add_argument(f"--{name}", type=type(value), default=value)
    main(parser.parse_args([]))


def with_dataclass(change, main):
    main(dataclasses.make_dataclass(change.root_class, change.values)(**change.values))


def with_ml_collections(change, main):
    import ml_collections

    main(ml_collections.ConfigDict(change.values))


def with_hydra(change, main):
    import hydra
    import omegaconf

    assert omegaconf.__version__.startswith("2.3"), "this is not the OmegaConf that Hydra installs"
    Path("conf/model").mkdir(parents=True, exist_ok=True)
    Path("conf/model/small.yaml").write_text("rate: ${lr}\nroot: ${oc.env:DATA_ROOT}/c4\n")
    Path("conf/job.yaml").write_text(json.dumps({"defaults": [{"model": "small"}, "_self_"], **change.values}))  # fmt: skip
    environment = {"DATA_ROOT": "/data", "HYDRA_FULL_ERROR": "1"}
    argv = ["job", "hydra/job_logging=disabled"]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, environment):
        hydra.main(str(Path("conf").resolve()), "job", version_base=None)(main)()


CONFIGS = [with_argparse, with_dataclass, with_ml_collections, with_hydra]


def digest(state):
    """Shares no code with schemagen's own flattening."""
    parts = [getattr(state["model"], "beta", None)] if isinstance(state, dict) and "model" in state else []  # fmt: skip
    for leaf in jax.tree.leaves(state):
        is_generator = isinstance(leaf, np.random.Generator)
        parts.append(leaf.bit_generator.state if is_generator else to_numpy(leaf).tobytes())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def live(kind, with_config, change, folder, last):
    """Returns the digest of the state at each step, or the class of the refusal."""
    make, train = getattr(states, f"{kind}_state"), getattr(states, f"{kind}_step")
    digests = {}

    def main(config):
        with JOB.open_manager(folder, make, config=config, may_change=["log_every"]) as manager:
            restored = manager.restore_or_init()
            state = restored.state
            digests[restored.number] = digest(state)
            for step in manager.until(last):
                state = train(state, step)
                manager.save(state)
                digests[step] = digest(state)

    try:
        with mock.patch.dict(vars(states.CODE), change.code), change.flags or contextlib.nullcontext():  # fmt: skip
            with_config(change, main)
    except schemagen.SchemagenError as error:
        return type(error).__name__
    return digests


def first(kind):
    """Step 3 is set aside, so that the second life has to train it again."""
    results = {}
    for with_config in CONFIGS:
        folder = Path("runs", with_config.__name__)
        results[folder.name] = live(kind, with_config, Change(), folder, 3)
        shutil.rmtree(folder / "3")
    return results


def second(kind):
    states.CODE.seed = 1
    results = {}
    for with_config in CONFIGS:
        outcomes = results[with_config.__name__] = {}
        for name, change in (HARMLESS | REAL).items():
            source = Path("runs", with_config.__name__)
            folder = shutil.copytree(source, Path("copies", source.name, name))
            outcomes[name] = live(kind, with_config, change(), folder, 3)
    return results


if __name__ == "__main__":
    life, kind = sys.argv[1:]
    warnings.simplefilter("error", schemagen.SchemagenWarning)
    project = Project(Path.cwd())
    if life == "first":
        project.ok("init", f"tests.restarts.states:{kind}_state", "--name", "job")
        project.ok("build")
    JOB = project.load()
    print("RESULT", json.dumps(globals()[life](kind)))
