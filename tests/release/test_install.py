"""The installed package works outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.project import REPOSITORY, Project

TUTORIAL = f"""
import sys
sys.path.insert(0, {str(REPOSITORY)!r})
from tests.release import run_page
run_page.main(run_page.TUTORIAL)
"""


def call(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorial_in_an_empty_folder(tmp_path, source, monkeypatch):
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
    monkeypatch.setenv("PATH", f"{env / 'bin'}{os.pathsep}{os.environ['PATH']}")
    call("python", "-c", f"import schemagen; assert {str(env)!r} in schemagen.__file__", cwd=work)
    call("schemagen", "--help", cwd=work)
    if source == "wheel":  # pip builds the same wheel from git.
        call(sys.executable, "-c", TUTORIAL, cwd=work)
