"""What operators, schedulers and evaluators do to a run."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import schemagen
from schemagen import Add, Best, Drop
from schemagen.checkpoint import step_metrics
from schemagen.storage import claims, commits, listing
from schemagen.storage.files import StoragePath
from tests.support import plain_orbax, processes
from tests.support.damage import names, numbered
from tests.support.history import assert_holds, crashing, job, state
from tests.support.project import generate, run
from tests.support.states import assert_same, make_state, other_seed, train, trained

ANY_COMMIT = pytest.mark.parametrize("commit_file", [False, True])
VAL = Best("val", mode="min")


def opened(folder, *frozen, **options):
    return job(*frozen).open_manager(folder, state, **options)


def save(manager, *steps, seed=0, **options):
    for step in steps:
        manager.save(state(c=seed + step), step=step, **options)
    manager.wait()


def resumed(folder, *frozen, **options):
    with opened(folder, *frozen, **options) as manager:
        return manager.restore_or_init()


@pytest.mark.parametrize("donates", [False, True])
def test_the_loop_stays_within_two_slow_steps_of_the_device(tmp_path, donates):
    finished = []

    def on_device(x):
        time.sleep(0.15)
        finished.append(float(x))
        return x

    def update(x):
        return x @ jnp.eye(512) + 1 + 0 * jax.pure_callback(on_device, x[0, 0], x[0, 0])

    train_step, leads = jax.jit(update, donate_argnums=(0,) * donates), []
    x = jnp.zeros((512, 512))
    with generate("all: Params = Params()").open_manager(tmp_path, [x], every=99) as manager:
        for step in manager.until(8):
            x = train_step(x)
            manager.save([x])
            leads.append(step - len(finished))
    assert max(leads) <= 2, leads


def test_a_rebuilt_state_does_not_cost_the_trained_one(module, tmp_path):
    with module.open_manager(tmp_path, make_state, keep=2) as manager:
        for last in (5, 9):
            rebuilt = make_state()
            for step in manager.until(last):
                manager.save(train(rebuilt, step - 1, step))
    assert names(tmp_path) == ["5", "8", "9"] and "highest Step" in run("show", tmp_path).out
    assert_same(module.restore(tmp_path, other_seed, step=5).state, trained(5))


def test_a_slow_evaluator_finds_the_true_best(tmp_path):
    scores = {1: 5, 2: 1, 3: 4, 4: 3, 5: 2, 6: 6}
    with opened(tmp_path, keep=1, keep_best=VAL) as manager:
        save(manager, 1, 2, 3, 4, 5, 6)
        for step, score in scores.items():
            schemagen.add_metrics(tmp_path, step, {"val": score})
        save(manager, 7, 8)
    assert names(tmp_path) == ["2", "7", "8"]
    assert_holds(job().restore(tmp_path, state, step=VAL).state, c=2)


def test_unscored_checkpoints_are_bounded_and_follow_names_those_that_it_missed(tmp_path):
    with opened(tmp_path, keep=1, keep_best=VAL, keep_unscored=3) as manager:
        save(manager, 1)
        follower = schemagen.follow(tmp_path, timeout=0)
        assert next(follower) == 1
        save(manager, 2, 3, 4, 5, 6)
    with pytest.warns(schemagen.SchemagenWarning, match="missed .*: 2, 3"):
        assert list(follower) == [4, 5, 6]


def test_a_metric_that_the_trainer_passes_keeps_no_unscored_checkpoint(tmp_path):
    with opened(tmp_path, keep=1, keep_best=VAL, every=2) as manager:
        save(manager, 2, metrics={"val": 1})
        save(manager, 4)
    with opened(tmp_path, keep=1, keep_best=VAL) as manager:
        manager.restore_or_init()
        save(manager, 5, 6)
    assert names(tmp_path) == ["2", "6"]


def test_a_score_that_is_replaced_counts(tmp_path):
    with opened(tmp_path, keep=1, keep_best=VAL) as manager:
        save(manager, 1, metrics={"val": 1})
        save(manager, 2, metrics={"val": 2})
        schemagen.add_metrics(tmp_path, 1, {"val": 9})
        save(manager, 3, metrics={"val": 3})
    assert names(tmp_path) == ["2", "3"]


@ANY_COMMIT
@pytest.mark.parametrize("at_write", [1, 2])
def test_metrics_that_race_a_deletion_leave_no_folder(tmp_path, monkeypatch, at_write, commit_file):
    for step in (1, 2):
        job().save(tmp_path, state(), step=step, commit_file=commit_file)
    write, writes = StoragePath.replace, []

    def delete_first(place, data):
        writes.append(place)
        if len(writes) == at_write:
            schemagen.prune(tmp_path, keep=1, commit_file=commit_file)
        write(place, data)

    monkeypatch.setattr(step_metrics.StoragePath, "replace", delete_first)
    with pytest.raises(schemagen.CheckpointNotFoundError):
        schemagen.add_metrics(tmp_path, 1, {"val": 1})
    assert names(tmp_path) == ["2"]


def test_every_milestone_is_due(tmp_path):
    with opened(tmp_path, every="idle", keep_every=10) as manager:
        for _ in manager.until(200):
            manager.save(state())
    assert set(names(tmp_path)) == {str(step) for step in range(10, 201, 10)}


def test_a_step_of_the_old_code_erases_no_history(tmp_path):
    edits, options = [Drop("b"), Add("b")], {"config": {"lr": 1}, "keep": 1}
    with opened(tmp_path, keep_every=2, **options) as manager:
        manager.restore_or_init(edits=edits, extras={"run_id": "first"})
        save(manager, 2, 3)
    plain_orbax.save(tmp_path, 4, state=job().to_checkpoint(state(b=4, c=4)))
    with pytest.raises(schemagen.ConfigError, match="lr: 1 there"):
        resumed(tmp_path, config={"lr": 2})
    with pytest.warns(schemagen.SchemagenWarning, match="2: multiple of 2"):  # noqa: SIM117
        with opened(tmp_path, **options) as manager:
            restored = manager.restore_or_init(edits=edits, extras={"run_id": "second"})
            save(manager, 5)
    assert_holds(restored.state, b=4, c=4)
    assert job().restore(tmp_path, state).extras == {"run_id": "first"}
    assert names(tmp_path) == ["2", "4", "5"]


def answer_a_preemption(manager, step):
    with pytest.raises(schemagen.Preempted), manager:
        signal.raise_signal(signal.SIGUSR1)
        save(manager, step, seed=100)


@ANY_COMMIT
@pytest.mark.filterwarnings("ignore:The job before")
@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("theirs", [13, 20, 27])
def test_a_requeued_job_goes_on_after_its_predecessors_last_save(tmp_path, theirs, has_begun, commit_file):  # fmt: skip
    options = {"keep": 1, "every": 10, "commit_file": commit_file}
    old = opened(tmp_path, "a", signals=["SIGUSR1"], **options)
    old.restore_or_init()
    if has_begun:
        save(old, 10)
    with opened(tmp_path, "a", **options) as new:
        assert new.restore_or_init().number == 10 * has_begun
        answer_a_preemption(old, theirs)
        save(new, 11, 20)
        assert_holds(job("a").restore(tmp_path, state).state, c=20)
        save(new, 30)
    assert_holds(resumed(tmp_path, "a").state, c=30)
    assert (f"{theirs}.rolled-back" in names(tmp_path)) == (theirs >= 20)


@ANY_COMMIT
@pytest.mark.filterwarnings("ignore:The job before")
@pytest.mark.parametrize("theirs", [13, 20, 27])
def test_a_requeued_job_goes_on_while_its_predecessor_still_writes(tmp_path, monkeypatch, theirs, commit_file):  # fmt: skip
    old = opened(tmp_path, signals=["SIGUSR1"], commit_file=commit_file)
    save(old, 10)
    new = opened(tmp_path, commit_file=commit_file)
    kind = commits.ByMarker if commit_file else commits.ByRename
    commit = kind.commit

    def overlap(self, staging):
        monkeypatch.undo()
        assert new.restore_or_init().number == 10
        save(new, 20)
        commit(self, staging)

    monkeypatch.setattr(kind, "commit", overlap)
    with contextlib.suppress(schemagen.StepError, schemagen.StorageError):
        answer_a_preemption(old, theirs)
    with new:
        save(new, 30)
    assert_holds(job().restore(tmp_path, state, step=20).state, c=20)
    assert_holds(resumed(tmp_path).state, c=30)


def test_a_job_that_lags_does_not_take_over_from_its_successor(tmp_path):
    with opened(tmp_path) as stale:
        stale.restore_or_init()
        save(stale, 10)
        successor = opened(tmp_path, signals=["SIGUSR1"])
        successor.restore_or_init()
        answer_a_preemption(successor, 50)
        with pytest.raises(schemagen.StepError):
            save(stale, 20)
    assert names(tmp_path) == ["10", "50"]


@pytest.mark.slow
@ANY_COMMIT
def test_a_predecessor_that_is_dead_but_not_reaped_is_no_rival(module, tmp_path, commit_file):
    module.save(tmp_path, numbered(1), step=1)
    with processes.start("killed_before_commit", tmp_path, commit_file) as zombie:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        module.save(tmp_path, numbered(5), step=5, commit_file=commit_file)
    assert names(tmp_path) == ["1", "5"]


@ANY_COMMIT
@pytest.mark.parametrize("machine", [None, "another machine"])
@pytest.mark.filterwarnings("ignore:Resumed from .*copy")
def test_neither_a_copy_nor_a_reader_disturbs_a_save_in_flight(tmp_path, monkeypatch, machine, commit_file):  # fmt: skip
    job().save(tmp_path / "run", state(c=1), step=1)
    kind = commits.ByMarker if commit_file else commits.ByRename
    commit = kind.commit

    def meanwhile(self, staging):
        monkeypatch.undo()
        if machine:
            claim = replace(claims.read_claim(staging.folder), machine=machine)
            staging.folder.write({"_SCHEMAGEN_CLAIM": claim.encode()})
        assert resumed(tmp_path / "run", commit_file=commit_file).number == 1
        with opened(shutil.copytree(tmp_path / "run", tmp_path / "copy"), commit_file=commit_file) as copy:  # fmt: skip
            copy.restore_or_init()
            save(copy, 2 if machine else 90, seed=100)
        commit(self, staging)

    monkeypatch.setattr(kind, "commit", meanwhile)
    job().save(tmp_path / "run", state(c=2), step=2, commit_file=commit_file)
    assert_holds(resumed(tmp_path / "run").state, c=2)
    assert_holds(resumed(tmp_path / "copy").state, c=102 if machine else 190)


@pytest.mark.filterwarnings("ignore:These checkpoints on the hosts")
def test_a_copy_that_shares_the_local_directory_is_another_run(tmp_path):
    options = {"every": 10, "local_directory": tmp_path / "local"}
    with opened(tmp_path / "run", **options) as manager:
        save(manager, 10)
    with crashing(opened(shutil.copytree(tmp_path / "run", tmp_path / "copy"), **options)) as copy:
        copy.restore_or_init()
        save(copy, 11, seed=100)
    assert_holds(resumed(tmp_path / "run", **options).state, c=10)


@pytest.mark.filterwarnings("ignore:These checkpoints on the hosts")
def test_a_reused_local_directory_does_not_grow(tmp_path):
    for number in range(1, 5):
        with opened(tmp_path / str(number), local_directory=tmp_path / "local") as manager:
            manager.restore_or_init()
            save(manager, number)
    assert names(tmp_path / "local") == ["3.rolled-back", "4"]


@pytest.mark.parametrize("later", [(), (3,), (3, 4)])
@pytest.mark.parametrize("is_pruned", [False, True])
def test_a_mirror_across_a_rollback_resumes_the_present_branch(tmp_path, later, is_pruned):
    def mirror():
        subprocess.run(["cp", "-ru", f"{tmp_path}/run/.", tmp_path / "backup"], check=True)

    with opened(tmp_path / "run") as manager:
        save(manager, 1, 2, 3, 5, 6)
        mirror()
        manager.rollback(2)
        save(manager, *later, seed=100)
    if is_pruned:
        schemagen.prune(tmp_path / "run", set_aside=True)
    mirror()
    expected = 100 + later[-1] if later else 2
    verdict = run("verify", tmp_path / "backup")
    assert verdict.code == 1 and "abandoned-step" in verdict.out
    assert_holds(job().restore(tmp_path / "backup", state).state, c=expected)
    with opened(tmp_path / "backup") as manager:
        with pytest.warns(schemagen.SchemagenWarning, match="has abandoned"):
            assert_holds(manager.restore_or_init().state, c=expected)
        save(manager, 5, seed=200)
    assert_holds(resumed(tmp_path / "backup").state, c=205)


@pytest.mark.parametrize("loss", ["deleted", "moved"])
def test_frozen_values_are_written_again_once_their_holder_has_gone(tmp_path, loss):
    with opened(tmp_path / "run", "a", keep=1) as manager:
        for step in (1, 2, 3, 4):
            if step == 3 and loss == "deleted":
                shutil.rmtree(tmp_path / "run/1")
            elif step == 3:
                (tmp_path / "run").rename(tmp_path / "moved")
            manager.save(state(a=7, c=step), step=step)
            manager.wait()
    assert names(tmp_path / "run") == ["3", "4"]
    assert_holds(resumed(tmp_path / "run", "a").state, a=7, c=4)


def test_a_rollback_that_is_killed_after_it_has_renamed_a_holder(tmp_path, monkeypatch):
    job().save(tmp_path, state(a=1, c=1), step=1)
    for step in (2, 3):
        job("a").save(tmp_path, state(a=7, c=step), step=step)
    set_aside = commits.ByRename.set_aside

    def die_after_one(self, step, reason):
        set_aside(self, step, reason)
        raise InterruptedError

    with monkeypatch.context() as patch:
        patch.setattr(commits.ByRename, "set_aside", die_after_one)
        assert run("rollback", tmp_path, 1).code != 0
    assert names(tmp_path) == ["1", "2.rolled-back", "3"]
    with pytest.warns(schemagen.SchemagenWarning, match="3.rolled-back"):
        assert_holds(resumed(tmp_path, "a").state, a=1, c=1)


def test_the_newest_checkpoint_may_be_deleted_by_hand(tmp_path):
    with opened(tmp_path, keep=1, keep_every=20) as manager:
        save(manager, *range(20, 35))
        shutil.rmtree(tmp_path / "34")
        save(manager, 35)
    assert names(tmp_path) == ["20", "35"]


@pytest.mark.parametrize("writer", ["the same manager", "a new manager", "the function"])
def test_a_rollbacks_target_may_be_deleted_by_hand(tmp_path, writer):
    with opened(tmp_path) as manager:
        save(manager, 1, 2, 3)
        manager.rollback(2)
        shutil.rmtree(tmp_path / "2")
        if writer == "the same manager":
            save(manager, 3, seed=100)
    if writer == "the function":
        job().save(tmp_path, state(c=103), step=3)
    elif writer == "a new manager":
        with opened(tmp_path) as manager:
            assert manager.restore_or_init().number == 1
            save(manager, 3, seed=100)
    assert_holds(resumed(tmp_path).state, c=103)


@pytest.mark.parametrize("uses", ["its own", "the restored"])
def test_a_list_in_the_extras_is_followed_in_every_life(tmp_path, uses):
    for last in (2, 5):
        losses = []
        with opened(tmp_path, every=2) as manager:
            restored = manager.restore_or_init(extras={"losses": losses})
            losses = losses if uses == "its own" else restored.extras["losses"]
            for step in manager.until(9):
                losses.append(step)
                if step > last:
                    break
                manager.save(state())
    assert job().restore(tmp_path, state).extras == {"losses": [1, 2, 3, 4, 5]}


class Flaky:
    position, fails_at = 0, None

    def get_state(self):
        if self.position == self.fails_at:
            raise ConnectionError
        return self.position

    def set_state(self, position):
        self.position = position


@pytest.mark.parametrize("fails", ["data", "note"])
def test_a_checkpoint_that_lacks_an_extra_is_not_the_one_to_resume(tmp_path, fails):
    data = Flaky()
    data.fails_at = 2 if fails == "data" else None
    with opened(tmp_path, keep=1) as manager:
        manager.restore_or_init(extras={"data": data})
        data.position = 1
        save(manager, 1, extras={"note": 1})
        data.position = 2
        with pytest.raises(schemagen.UsageError, match="without some extras"):
            save(manager, 2, extras={"note": object() if fails == "note" else 2})
    assert names(tmp_path) == ["1", "2"] and fails not in job().restore(tmp_path, state).extras
    with (
        opened(tmp_path) as manager,
        pytest.warns(schemagen.SchemagenWarning, match="lacks extras"),
    ):
        restored = manager.restore_or_init(extras={"data": Flaky()})
    assert (restored.number, restored.extras["data"].position, restored.extras["note"]) == (1, 1, 1)


def test_an_extra_that_no_manifest_could_hold_is_refused_at_the_first_call(tmp_path):
    with opened(tmp_path, every=100) as manager, pytest.raises(schemagen.UsageError, match="limit"):
        manager.save(state(), step=1, extras={"buffer": np.zeros(100 << 20, np.uint8)})


def test_a_resume_from_nan_names_the_last_sound_checkpoint(tmp_path):
    with opened(tmp_path, keep=1) as manager, pytest.warns(schemagen.SchemagenWarning):
        save(manager, 1, 2)
        for step in (3, 4):
            manager.save(state() | {"a": np.full(512, np.nan, "f4")}, step=step)
        manager.wait()
    with pytest.warns(schemagen.SchemagenWarning, match="last sound checkpoint is step 2"):
        resumed(tmp_path)


def test_the_command_rolls_back_without_a_rename(tmp_path, monkeypatch):
    for step in (1, 2):
        job().save(tmp_path, state(c=step), step=step)
    rename = os.rename
    monkeypatch.setattr(os, "rename", lambda old, new: 1 / 0 if os.path.isdir(old) else rename(old, new))  # fmt: skip
    assert run("rollback", tmp_path, 1, "--commit-file").code == 0
    assert names(tmp_path) == ["1", "2.rolled-back"]


@pytest.mark.parametrize("options", [{}, {"keep_every": 1}, {"keep": 5000}])
def test_a_save_looks_at_no_more_names_in_a_long_run(tmp_path, monkeypatch, options):
    number_of, looks = listing.is_index, []
    with opened(tmp_path, **options) as manager:
        monkeypatch.setattr("schemagen.storage.run.is_index", lambda x: looks.append(x) or number_of(x))  # fmt: skip
        counts = []
        for step in range(1, 41):
            save(manager, step)
            counts.append(len(looks))
    assert counts[39] - counts[38] == counts[9] - counts[8]
