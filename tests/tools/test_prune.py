"""`prune`: it frees space, and never takes what the run needs."""

import os
import threading

import numpy as np
import pytest

import schemagen
from tests.support import damage, history, plain_orbax
from tests.support.project import generate, run
from tests.support.states import files


@pytest.fixture
def steps(tmp_path):
    for step, score in enumerate([5, 1, 9, 4, 6, 7], 1):
        history.job().save(tmp_path, history.state(a=step), step=step, metrics={"a:b": score})
    return tmp_path


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ([], "123456"),
        (["--keep=2"], "56"),
        (["--keep-every=4"], "46"),
        (["--keep-best=a:b:min"], "26"),
        (["--keep-best=a:b:2:min", "--keep-best", " a:b : 1 : MAX"], "2346"),
        (["--keep=1", "--dry-run"], "123456"),
    ],
)
def test_what_stays(steps, options, left):
    result = run("prune", steps, *options)
    assert (result.code, damage.names(steps)) == (0, list(left)), result.text


def test_the_bytes_are_those_of_the_files(steps):
    def used():
        return sum(path.stat().st_size for path in steps.rglob("*") if path.is_file())

    before, foreseen = used(), schemagen.prune(steps, keep=2, dry_run=True)
    assert schemagen.prune(steps, keep=2) == foreseen
    assert foreseen.nbytes == before - used() > 0


@pytest.mark.parametrize("option", ["--keep=0", "--keep-best=loss", "--keep-best=a:b:x"])
def test_a_wrong_option_deletes_nothing(steps, option):
    before = files(steps)
    assert run("prune", steps, "--keep-every=9", option).code == 2
    assert files(steps) == before


def test_nothing_goes_if_the_latest_step_is_damaged(steps):
    damage.flip_largest_chunk(steps / "6")
    with pytest.raises(schemagen.DamageError, match="nothing was deleted"):
        schemagen.prune(steps, keep=1)
    assert damage.names(steps) == list("123456")


def test_folders_that_were_set_aside_go_only_when_asked(steps):
    run("rollback", steps, 4)
    (steps / "notes.damaged").mkdir()
    assert sorted(schemagen.prune(steps, keep=3).deleted) == ["1"]
    assert sorted(schemagen.prune(steps, set_aside=True).deleted) == [
        "5.rolled-back",
        "6.rolled-back",
    ]
    assert damage.names(steps) == ["2", "3", "4", "notes.damaged"]


def test_a_holder_and_the_steps_of_others_stay(tmp_path):
    plain_orbax.save(tmp_path, 1, state={"w": np.ones(2)})
    generate('w: Params = Params(under="w")').save(tmp_path, {"w": np.ones(2)}, step=2)
    history.job().save(tmp_path, history.state(a=1), step=3)
    with history.job("a").open_manager(tmp_path, history.state) as manager:
        state = manager.restore_or_init().state
        for step in (4, 5):
            manager.save(state, step=step)
    assert "Kept 3: holds Frozen values of step 5" in run("prune", tmp_path, "--keep=1").out
    assert damage.names(tmp_path) == ["1", "2", "3", "5"]
    history.assert_holds(history.job("a").restore(tmp_path, history.state).state, a=1)


@pytest.mark.parametrize("commit_file", [False, True])
def test_beside_a_live_trainer(tmp_path, commit_file):
    job, is_done, errors = history.job(), threading.Event(), []

    def prune_again_and_again():
        while not is_done.is_set():
            try:
                schemagen.prune(tmp_path, keep=1, set_aside=True, commit_file=commit_file)
            except Exception as error:
                errors.append(error)

    pruner = threading.Thread(target=prune_again_and_again)
    with job.open_manager(tmp_path, history.state, keep=2, commit_file=commit_file) as manager:
        manager.save(history.state(), step=0)
        manager.wait()
        pruner.start()
        try:
            for step in range(1, 30):
                manager.save(history.state(a=step), step=step)
        finally:
            is_done.set()
            pruner.join()
    assert errors == []
    history.assert_holds(job.restore(tmp_path, history.state).state, a=29)


@pytest.mark.parametrize("commit_file", [False, True])
def test_what_a_killed_prune_has_left_is_cleared(steps, monkeypatch, commit_file):
    def killed(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rmdir", killed)
        schemagen.prune(steps, keep=5, commit_file=commit_file)
    assert len(damage.names(steps)) == 6 and run("verify", steps).code == 0
    schemagen.prune(steps, keep=5, commit_file=commit_file)
    assert damage.names(steps) == ["2", "3", "4", "5", "6"]
