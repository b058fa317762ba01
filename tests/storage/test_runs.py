"""Nothing is called empty, damaged or deletable without the evidence."""

import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import schemagen
from schemagen.storage.backends.disk import Disk
from schemagen.storage.files import locate
from schemagen.storage.run import Run, StepDeletedError, require_undeleted
from tests.support import plain_orbax
from tests.support.damage import names, numbered, save_steps
from tests.support.project import REPOSITORY
from tests.support.states import assert_same, files

BOTH = pytest.mark.parametrize("commit_file", [False, True])


def resume(module, directory, **options):
    with module.open_manager(directory, lambda: numbered(0), **options) as manager:
        return manager.restore_or_init()


def go_on(module, directory, *steps, **options):
    with module.open_manager(directory, lambda: numbered(0), **options) as manager:
        for step in steps:
            assert manager.save(numbered(step), step=step)


@pytest.mark.parametrize(
    "name", ["sweep/lr[0.1]", "a*b?", "50% #1 {x}", "a|b:c", "実験\u30001", "4711"]
)
def test_a_path_stays_text(module, tmp_path, name):
    go_on(module, tmp_path / name, 1, 2, 3, keep=2)
    assert names(tmp_path / name) == ["2", "3"]
    for directory in (tmp_path / name, (tmp_path / name).as_uri()):
        assert_same(resume(module, directory).state, numbered(3))


@pytest.mark.parametrize(
    ("directory", "message"),
    [("a\\b", "backslash"), ("az://bucket/run", "scheme az://"), ("s3:/bucket", "names no bucket"), ("gs:/bkt/run", "names no bucket"), ("file://host/run", "no local file")],
)  # fmt: skip
def test_a_directory_that_cannot_work_is_refused_at_once(module, project, directory, message):
    with pytest.raises(schemagen.UsageError, match=message):
        module.open_manager(directory, numbered(0))
    with pytest.raises(schemagen.UsageError, match=message):
        module.save(directory, numbered(1), step=1)
    assert files(project.root) == {}


def test_markers_are_asked_for_in_a_run_that_has_none(module, tmp_path):
    save_steps(module, tmp_path, 1, 2)
    for marker in list(tmp_path.rglob("commit_success.txt")):
        marker.unlink()
    assert_same(resume(module, tmp_path, commit_file=True).state, numbered(2))
    assert names(tmp_path) == ["1", "2"]


def _lose_marker(run):
    shutil.rmtree(run / "1")
    (run / "2/commit_success.txt").unlink()


NOT_EMPTY = {
    "set aside": (lambda run: (shutil.rmtree(run / "1"), (run / "2").rename(run / "2.damaged")), "2.damaged, which was set aside"),
    "dangling link": (lambda run: (shutil.rmtree(run), run.mkdir(), (run / "2").symlink_to("gone")), "link to nowhere"),
    "newer dangling link": (lambda run: (run / "3").symlink_to("gone"), "link to nowhere"),
    "dangling run": (lambda run: (shutil.rmtree(run), run.symlink_to("gone")), "link to nowhere"),
    "any name": (lambda run: (shutil.rmtree(run / "1"), (run / "2").rename(run / "best")), "best looks like a checkpoint"),
    "one level down": (lambda run: (run.rename(run.with_name("x")), run.mkdir(), run.with_name("x").rename(run / "checkpoints")), "looks like a checkpoint"),
    "two names": (lambda run: [(run / n).rename(run / f"{x}_2") for n, x in (("1", "actor"), ("2", "critic"))], "two names"),
    "purged": (lambda run: [x.unlink() for x in run.rglob("*") if x.is_file()], "not a whole checkpoint"),
    "unordered names": (lambda run: [(run / n).rename(run / x) for n, x in (("1", "step1_acc_91"), ("2", "step2_acc_88"))], "do not tell which is later"),
    "emptied Flax file": (lambda run: (shutil.rmtree(run), run.mkdir(), (run / "checkpoint_500").touch()), "checkpoint_500 is damaged"),
    "dangling item": (lambda run: (shutil.rmtree(run / "2/state"), (run / "2/state").symlink_to("gone")), "link to nowhere"),
    "lost marker": (_lose_marker, "not a whole checkpoint"),
}  # fmt: skip


@pytest.mark.parametrize("case", NOT_EMPTY)
def test_it_never_starts_from_nothing_beside_what_was_a_checkpoint(module, tmp_path, case):
    harm, message = NOT_EMPTY[case]
    go_on(module, tmp_path / "run", 1, 2, commit_file=True)
    harm(tmp_path / "run")
    before = files(tmp_path)
    with pytest.raises(schemagen.SchemagenError, match=message):
        resume(module, tmp_path / "run")
    assert files(tmp_path) == before


@BOTH
def test_the_users_own_files_are_left_alone(module, tmp_path, commit_file):
    for name in (
        "20241225/notes.txt",
        "0/log",
        "20250102/default/events.log",
        "config.json",
        "logs/events.out.tfevents.1.host.2",
        "log_7",
        "5",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"a": 1}')
    np.save(tmp_path / "losses.npy", np.ones(3))
    os.mkfifo(tmp_path / "pipe")
    before = files(tmp_path)
    assert resume(module, tmp_path, commit_file=commit_file).path is None
    go_on(module, tmp_path, 1, 2, keep=1, commit_file=commit_file)
    assert resume(module, tmp_path, commit_file=commit_file).step == 2
    assert before.items() < files(tmp_path).items() and "1" not in names(tmp_path)


def test_files_whose_owner_has_no_name(module, tmp_path, monkeypatch):
    save_steps(module, tmp_path, 1)
    for name in ("pwd.getpwuid", "grp.getgrgid"):  # Only root could give the files away.
        monkeypatch.setattr(name, lambda number: {}[number])
    assert_same(resume(module, tmp_path).state, numbered(1))


@BOTH
def test_keep_deletes_only_what_is_this_runs(module, tmp_path, commit_file):
    run = tmp_path / "b"
    module.save(run, numbered(1, size=5), step=1)  # Another model.
    plain_orbax.save(run, 2, state=module.to_checkpoint(numbered(2)))
    save_steps(module, run, 3)
    save_steps(module, tmp_path / "a", 4)
    (run / "4").symlink_to(tmp_path / "a/4")
    linked = files(tmp_path / "a")
    go_on(module, run, 5, 6, keep=1, commit_file=commit_file)
    assert (names(run), files(tmp_path / "a")) == (["1", "2", "6"], linked)


def test_steps_that_were_restored_with_edits_are_this_runs(module, tmp_path):
    old = numbered(1)
    del old["model"].small
    module.save(tmp_path, old, step=1)
    with module.open_manager(tmp_path, numbered(0), keep=1) as manager:
        manager.save(manager.restore_or_init(edits=[schemagen.Add("model/small")]).state, step=2)
    assert names(tmp_path) == ["2"]


@BOTH
def test_a_reader_beside_a_writer_gets_the_latest(module, tmp_path, commit_file):
    go_on(module, tmp_path, 1, commit_file=commit_file)
    options = {"keep": 1, "commit_file": commit_file}
    writer = threading.Thread(target=go_on, args=(module, tmp_path, *range(2, 40)), kwargs=options)
    seen = set()
    with module.open_manager(tmp_path, numbered(0)) as reader:  # It holds SIGTERM for the thread.
        writer.start()
        while writer.is_alive():
            for restore in (reader.restore, lambda: module.restore(tmp_path, numbered(0))):
                restored = restore()
                assert_same(restored.state, numbered(restored.step))
                seen.add(restored.step)
    assert len(seen) > 2 and names(tmp_path) == ["39"]


def test_the_empty_folder_that_a_deletion_ends_with_is_no_damage(tmp_path):
    with pytest.raises(StepDeletedError):
        require_undeleted(locate(tmp_path), patient=True)


@pytest.mark.slow
def test_a_sample_of_the_fault_sweep():
    command = [sys.executable, "-m", "tests.support.sweep", "disk", "30"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert all(word in result.stdout for word in ("finished", "StorageError", "killed"))


@BOTH
def test_items_that_a_checkpointer_wrote_one_by_one(module, tmp_path, commit_file):
    for step in (3, 4):
        plain_orbax.save_tree(tmp_path / f"{step}/state", module.to_checkpoint(numbered(step)))
    assert_same(resume(module, tmp_path, commit_file=commit_file).state, numbered(4))


def test_a_run_with_a_number_for_its_name_is_no_step(module, tmp_path):
    save_steps(module, tmp_path / "4711", 9)
    plain_orbax.save_tree(tmp_path / "4711/best", module.to_checkpoint(numbered(1)))
    assert_same(module.restore(tmp_path / "4711", numbered(0)).state, numbered(9))


def test_a_later_step_with_a_prefix_is_not_passed_over_in_silence(module, tmp_path):
    save_steps(module, tmp_path, 2, 900)
    (tmp_path / "900").rename(tmp_path / "checkpoint_900")
    with pytest.raises(schemagen.StepError, match="checkpoint_900 beside step 2"):
        resume(module, tmp_path)


def test_a_step_that_is_committed_during_a_resume_stays(module, tmp_path):
    go_on(module, tmp_path, 1, 2, commit_file=True)
    (marker := tmp_path / "2/commit_success.txt").unlink()

    class Late:
        """It is set once step 1 has been read, which is when the other job commits."""

        get_state, set_state = dict, lambda self, state: marker.touch()

    module.save(tmp_path / "other", numbered(1), step=1, extras={"data": Late()})
    module.save(tmp_path / "other", numbered(2), step=2, extras={"data": Late()})
    for step in "12":
        shutil.copy(tmp_path / "other" / step / "_CHECKPOINT_METADATA", tmp_path / step)
    with module.open_manager(tmp_path, numbered(0), commit_file=True) as manager:
        assert manager.restore_or_init(extras={"data": Late()}).step == 2


def test_keep_looks_again_before_it_deletes(module, tmp_path):
    with module.open_manager(tmp_path, numbered(0), keep=1) as manager:
        manager.save(numbered(1), step=1)
        manager.wait()
        shutil.rmtree(tmp_path / "1")
        (tmp_path / "1").mkdir()
        (tmp_path / "1/notes").write_text("mine")
        manager.save(numbered(2), step=2)
    assert names(tmp_path) == ["1", "2"]


def test_a_folder_that_is_listed_but_gone_does_not_block_a_start(tmp_path, monkeypatch):
    """SeaweedFS may go on listing an emptied folder of a large run."""
    real_list = Disk.list

    def list_with_a_ghost(self, path):
        entries = real_list(self, path)
        return {**entries, "2.damaged": True} if path == str(tmp_path) else entries

    monkeypatch.setattr(Disk, "list", list_with_a_ghost)
    Run(tmp_path).require_empty([])
    (tmp_path / "2.damaged").mkdir()
    with pytest.raises(schemagen.DamageError, match="which was set aside"):
        Run(tmp_path).require_empty([])
