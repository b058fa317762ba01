"""`schemagen check-resume`, on trainers with planted faults."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import schemagen
from tests.support.project import REPOSITORY, Project, run

pytestmark = pytest.mark.slow

TRAINER = Path(__file__).with_name("trainer.py")
LOADER_TRAINER = Path(__file__).with_name("loader_trainer.py")
SCRIPTED = Path(__file__).with_name("scripted.py")
FIELDS = 'params: Params = Params(under="weights")\naux: Aux = Aux(under="noise")\n'


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.schema(FIELDS)
    project.ok("build")
    return project.root / "generated"


@pytest.fixture(autouse=True)
def temporary(tmp_path, generated, monkeypatch):
    """Where the scratch folders go. Every test ends with none left."""
    folder = tmp_path / "a b{c}"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}{os.pathsep}{generated}")
    yield folder
    assert not list(folder.glob("schemagen-*"))


def check_trainer(fault):
    command = [sys.executable, TRAINER, "--workdir", "{run}", "--fault", fault]
    return run("check-resume", "--ignore", "seconds", "--", *command)


def check_script(*lives, options=()):
    return run("check-resume", *options, "--", sys.executable, SCRIPTED, "{run}", *lives)


def is_alive(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{int(pid)}/status").read_text()
    except FileNotFoundError:
        return False


def test_a_right_trainer_passes_behind_a_shell_and_keeps_one_step(temporary, tmp_path):
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, TRAINER, "--workdir={run}/ckpt"]
    result = run("check-resume", "--at", 2, "--ignore", "seconds", "--keep", "--", *command)
    (scratch,) = temporary.glob("schemagen-*")
    kept = scratch.rename(tmp_path / "kept")
    assert result.code == 0, result.text
    assert "kill at step 2 of {run}/ckpt: the two runs agree in 6 checkpoints" in result.out
    assert f"kept in {scratch}" in result.err
    for name in ("uninterrupted", "resumed"):
        assert [info.step for info in schemagen.steps(kept / name / "ckpt")] == [6]


@pytest.mark.parametrize("fault", ["iterator", "global-generator", "schedule"])
def test_state_that_is_not_saved_shows_in_the_step_after_the_kill(fault):
    result = check_trainer(fault)
    assert result.code == 1, result.text
    assert "kill at step 3.\nThe first to differ is step 4.\nLeaves:\n  weights\n" in result.out
    assert "Metrics:\n  loss is " in result.out
    assert "The usual causes" in result.out


@pytest.mark.parametrize("fault", ["no-restore", "wipe", "replay"])
def test_a_trainer_that_starts_over_did_not_resume(fault):
    result = check_trainer(fault)
    assert result.code == 1, result.text
    assert "did not resume after a kill at step 3" in result.out


@pytest.mark.parametrize(
    ("fault", "code", "text"),
    [
        ("none", 0, "The one exception is the state of the loader 'data'."),
        ("unused-and-restarted", 1, "step 4.\nExtras:\n  data\nThe usual"),
    ],
)
def test_a_loader_may_count_differently_but_not_stand_elsewhere(
    fault, code, text, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    result = run("check-resume", "--", sys.executable, LOADER_TRAINER, "{run}", fault)
    assert result.code == code, result.text
    assert text in result.out


def test_a_trainer_without_a_seed_gets_no_verdict():
    result = check_trainer("no-seed")
    assert (result.code, result.out) == (3, "")
    assert "not deterministic" in result.err
    assert "step 1.\nLeaves:\n  weights" in result.err


@pytest.mark.parametrize(
    ("lives", "code", "text"),
    [
        (["1 2 3=nan", "1 2 3", "3=nan"], 0, "agree in 3 checkpoints"),
        (["1 3 5 9", "1 4 6 9", "7 9"], 0, "Not compared: 4 checkpoints"),
        (["1 2 3 2=7 3 4", "1 2 3 2=7 3 4", "2=7 3 4"], 0, "agree in 6 checkpoints"),
        (["1 a:2 2 3", "1 a:2=unrecorded 2 3", "3"], 0, "Not compared: 1 checkpoint"),
        (["1 a:2 2 3", "1 a:2=lost 2 3", "3"], 1, "step 2 of {run}/a is missing"),
        (["1 2 3", "1 2 3", "3=3"], 1, "step 3.\nExtras:\n  best\nThe usual"),
        (["1 a:1 2 3 a:3", "1 a:1 2 3", "3 a:3=4"], 1, "step 3 of {run}/a.\n"),
        (["1 2 3 4", "1 2 3 4", "3"], 1, "step 4 is missing"),
        (["1 2 3", "1 2 3", ""], 1, "step 3 is missing"),
        (["1 2 3", "1 2 3", "3 4 5"], 1, "step 4, which is extra"),
        (["1 2 3", "1 2 3", "3=4 fail"], 1, "loss is 4.0, not 3.0"),
        (["1 2 3", "1 2 3", "fail"], 3, "resumed attempt, the command failed with exit code 1"),
        (["1 2 3", "1 fail"], 3, "ends with:\n  out of memory"),
        (["1 2 3", "1=5 2 3"], 3, "`--ignore NAME`"),
        (["1 3 9", "2 4 9", "9=1"], 3, "no checkpoint in common before the kill"),
        (["1 3 9", "1 4 9", "8"], 3, "Save the last step"),
        (["1 3 9", "1 9"], 3, "nothing is left to resume"),
        (["a:1 a:2", "b:1 b:2"], 3, "the same folder at each start"),
        (["0 5"], 3, "saved steps 0, 5 in {run}"),
        (["../other:1 ../other:2"], 3, "lies outside {run}"),
    ],
)
def test_the_verdict_on_what_three_lives_saved(lives, code, text):
    result = check_script(*lives)
    assert result.code == code, result.text
    assert text in result.text


def test_ignored_metrics_and_extras_may_differ():
    options = ["--ignore", "loss", "--ignore", "best"]
    result = check_script("1 2", "1=5 2", "2=6", options=options)
    assert result.code == 0, result.text
    assert "Ignored: best, loss." in result.out


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["--at", 3], "saved steps 2, 4, 6 in {run}"),
        (["--at", 6], "other than the last"),
        (["--at", -1], "not -1"),
        (["--ignore", "los"], "did you mean 'loss'?"),
        (["--timeout", "nan"], "positive number"),
    ],
)
def test_an_option_that_does_not_fit_is_a_usage_error(options, text):
    result = check_script("2 4 6", options=options)
    assert result.code == 2
    assert text in result.err


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ([], 2, "Give the command"),
        (["--"], 2, "Give the command"),
        (["--", "true"], 2, "has no {run}"),
        (["--", "true", "{run}"], 3, "saved no checkpoint"),
        (["--", "./no-such-trainer", "{run}"], 3, "could not be started"),
    ],
)
def test_a_command_that_cannot_be_checked(words, code, text):
    result = run("check-resume", *words)
    assert result.code == code
    assert text in result.err


def test_other_words_reach_the_command_as_they_are(tmp_path):
    words = ["{other}", "{}", "$HOME; *", "--", "--against", "x", "--keep", ""]
    script = "import json, sys; json.dump(sys.argv[3:], open(sys.argv[1], 'w'))"
    run("check-resume", "--", sys.executable, "-c", script, tmp_path / "seen", "{run}", *words)
    assert json.loads((tmp_path / "seen").read_text()) == words


def test_a_timeout_ends_a_child_in_a_group_of_its_own(tmp_path):
    script = 'set -m; sleep 600 & echo $! > "$1"; echo waiting; wait'
    command = ["bash", "-c", script, "{run}", tmp_path / "pid"]
    result = run("check-resume", "--timeout", 1, "--", *command)
    assert result.code == 3
    assert "did not end within 1 s" in result.err
    assert "  waiting" in result.err
    assert not is_alive((tmp_path / "pid").read_text())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_process_and_the_tool_imports_no_jax(number, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    command = ["sh", "-c", 'sleep 600 & echo $! > "$1"; wait', "{run}", pipe]
    tool = [sys.executable, "-X", "importtime", "-m", "schemagen", "check-resume", "--", *command]
    with subprocess.Popen(tool, stderr=subprocess.PIPE, text=True) as process:
        child = pipe.read_text()
        process.send_signal(number)
        _, errors = process.communicate()
    assert process.returncode == 3
    assert "interrupted" in errors
    assert " jax\n" not in errors
    assert not is_alive(child)


@pytest.mark.parametrize(
    ("fault", "text"),
    [("rollback", "ends at step 7, and not at step 6"), ("average", "{run}/mean")],
)
def test_runs_that_end_differently_never_pass(fault, text):
    result = check_trainer(fault)
    assert (result.code, text in result.out) == (1, True), result.text
