"""The example trainers resume exactly, by the proof that users have."""

import subprocess
import sys

import pytest

from tests.support.project import REPOSITORY, run


@pytest.mark.slow
@pytest.mark.parametrize("example", ["examples.train", "examples.ppo"])
def test_check_resume_passes(example, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    command = [
        sys.executable,
        "-W",
        "error::UserWarning",
        "-m",
        example,
        "{run}",
        "--steps=7",
        "--every=2",
    ]
    result = run("check-resume", "--", *command)
    assert result.code == 0, result.text


@pytest.mark.slow
@pytest.mark.parametrize("example", ["examples.train", "examples.ppo"])
def test_its_run_is_healthy(example, tmp_path):
    command = [sys.executable, "-m", example, tmp_path / "run", "--steps=40", "--every=2"]
    subprocess.run(command, cwd=REPOSITORY, check=True, capture_output=True)
    assert run("health", tmp_path / "run").out.startswith("There are no findings.")
