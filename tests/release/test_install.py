"""The installed package works outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.project import REPOSITORY, Project

SCRIPT = """
import jax.numpy as jnp, optax, schemagen, sys
from flax import nnx
from generated import training

def make(seed=0):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=training.filters.params)}

training.save("run", make(1))
assert jnp.array_equal(training.restore("run", make).state["model"].kernel[...], make(1)["model"].kernel[...])
assert schemagen.__file__.startswith(sys.prefix), schemagen.__file__
"""


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_and_build_in_an_empty_folder(tmp_path, source):
    copy, env, work = tmp_path / "copy", tmp_path / "env", tmp_path / "empty folder"
    shutil.copytree(REPOSITORY / "schemagen", copy / "schemagen")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    Project(copy).commit()

    # Offline: the dependencies and the build backend come from the environment of the tests.
    venv.create(env, with_pip=False)
    (site,) = env.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = (
        (env / "bin/python", "-m", "pip"),
        ("--no-index", "--no-deps", "--no-build-isolation"),
    )
    requirement = f"git+{copy.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", *offline, "-w", tmp_path, copy, cwd=tmp_path)
        (requirement,) = tmp_path.glob("schemagen_jax-*.whl")
    call(*pip, "install", *offline, "--ignore-installed", requirement, cwd=tmp_path)
    assert (site / "schemagen/py.typed").exists()

    work.mkdir()
    call(env / "bin/schemagen", "init", cwd=work)
    call(env / "bin/schemagen", "build", cwd=work)
    call(env / "bin/python", "-c", SCRIPT, cwd=work)
