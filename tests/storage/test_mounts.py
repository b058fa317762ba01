"""Mounts that cannot rename a folder, disks that fill up or lose power, and dead writers."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest

import schemagen
from schemagen.storage import claims, commits
from schemagen.storage.backends.disk import Disk
from tests.support import processes
from tests.support.damage import flip_largest_chunk, names, numbered, save_steps
from tests.support.project import REPOSITORY, run
from tests.support.states import assert_same

ANY_COMMIT = pytest.mark.parametrize("commit_file", [False, True])


class Killed(BaseException):
    pass


@pytest.fixture
def no_folder_renames(monkeypatch):
    rename = os.rename

    def only_files(old, new):
        if os.path.isdir(old):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        rename(old, new)

    monkeypatch.setattr(os, "rename", only_files)


def opened(module, folder, **options):
    return module.open_manager(folder, lambda: numbered(0), **options)


def die_in_a_save(module, folder, step, commit_file, machine="another machine"):
    """Leaves all that a writer on `machine` leaves if it is killed just before its commit."""

    def die(self, staging):
        claim = replace(claims.read_claim(staging.folder), machine=machine)
        staging.folder.write({"_SCHEMAGEN_CLAIM": claim.encode()})
        raise Killed

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        for kind in (commits.ByRename, commits.ByMarker):
            patch.setattr(kind, "commit", die)
            patch.setattr(kind, "abandon", lambda self, staging: None)
        module.save(folder, numbered(99), step=step, commit_file=commit_file)


@ANY_COMMIT
def test_twelve_dead_writers_are_not_called_damaged_and_do_not_pile_up(
    module, tmp_path, commit_file
):
    save_steps(module, tmp_path, 1)
    for attempt in range(12):
        die_in_a_save(module, tmp_path, 2 + attempt % 3, commit_file)
        with (
            warnings.catch_warnings(action="ignore"),
            opened(module, tmp_path, commit_file=commit_file) as manager,
        ):
            assert_same(manager.restore_or_init().state, numbered(1))
        assert len(names(tmp_path)) <= 3 and "damaged" not in "".join(names(tmp_path))
    module.save(tmp_path, numbered(4), step=4, commit_file=commit_file)
    assert names(tmp_path) == ["1", "4"]


def test_a_step_that_lost_only_its_marker_stays_until_the_run_has_passed_it(module, tmp_path):
    for step in (1, 9):
        module.save(tmp_path, numbered(step), step=step, commit_file=True)
    (tmp_path / "9/commit_success.txt").unlink()
    with opened(module, tmp_path, commit_file=True) as manager:
        with pytest.warns(schemagen.SchemagenWarning, match="9.unfinished"):
            manager.restore_or_init()
        manager.save(numbered(2), step=2)
        manager.wait()
        assert (tmp_path / "9.unfinished/_CHECKPOINT_METADATA").exists()
        manager.save(numbered(9), step=9)
    assert names(tmp_path) == ["1", "2", "9"]


def test_a_claim_that_no_process_of_this_machine_holds_is_dead(module, tmp_path):
    claim = claims.Claim()
    (tmp_path / "9.orbax-checkpoint-tmp-ab").mkdir()
    (tmp_path / "9.orbax-checkpoint-tmp-ab/_SCHEMAGEN_CLAIM").write_bytes(claim.encode())
    save_steps(module, tmp_path, 1)
    assert names(tmp_path) == ["1"]


@ANY_COMMIT
def test_a_plain_save_clears_what_it_has_passed(module, tmp_path, commit_file):
    die_in_a_save(module, tmp_path, 1, commit_file)
    module.save(tmp_path, numbered(2), step=2, commit_file=commit_file)
    assert names(tmp_path) == ["2"]


def test_a_live_writer_on_this_machine_keeps_its_files(module, tmp_path):
    die_in_a_save(module, tmp_path, 9, False, machine=claims.Claim().machine)
    before = names(tmp_path)
    with pytest.raises(schemagen.StepError, match="Another job is writing 9"):
        save_steps(module, tmp_path, 1)
    assert names(tmp_path) == before


def test_a_writer_that_was_taken_for_dead_commits_nothing(module, tmp_path, monkeypatch):
    commit = commits.ByRename.commit

    def overtaken(self, staging):
        monkeypatch.undo()
        monkeypatch.setattr(claims.Claim, "is_from_here", False)
        save_steps(module, tmp_path, 1)
        commit(self, staging)

    monkeypatch.setattr(commits.ByRename, "commit", overtaken)
    with pytest.raises(schemagen.StepError, match=r"taken .* over"):
        save_steps(module, tmp_path, 2)
    assert names(tmp_path) == ["1"]


def test_a_mount_that_cannot_rename_a_folder(module, tmp_path, no_folder_renames):
    with pytest.raises(schemagen.StorageError, match="commit_file=True"):
        save_steps(module, tmp_path, 1)
    for step in (1, 2, 3, 4):
        module.save(tmp_path, numbered(step), step=step, commit_file=True)
    flip_largest_chunk(tmp_path / "4")
    die_in_a_save(module, tmp_path, 5, True)
    with opened(module, tmp_path, commit_file=True) as manager:
        with pytest.warns(schemagen.SchemagenWarning, match="as 4.damaged:"):
            assert_same(manager.restore_or_init().state, numbered(3))
        assert_same(manager.rollback(2).state, numbered(2))
    assert run("rollback", tmp_path, 1).code == 0
    with opened(module, tmp_path, commit_file=True, keep=1) as manager:
        manager.save(numbered(7), step=2)
    assert names(tmp_path) == ["2", "2.rolled-back", "3.rolled-back", "4.damaged", "5.rolled-back"]
    assert_same(module.restore(tmp_path / "3.rolled-back", numbered(0)).state, numbered(3))


def test_half_of_a_rolled_back_step_is_not_taken_for_a_leftover(module, tmp_path, monkeypatch):
    for step in (1, 2):
        module.save(tmp_path, numbered(step), step=step, commit_file=True)
    move = Disk.move

    def die_midway(self, path, new):
        if path.endswith("state/_METADATA"):
            raise Killed
        move(self, path, new)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Disk, "move", die_midway)
        run("rollback", tmp_path, 1)
    module.save(tmp_path, numbered(3), step=3, commit_file=True)
    assert names(tmp_path) == ["1", "2.rolled-back", "3"]
    assert_same(module.restore(tmp_path / "2.rolled-back", numbered(0)).state, numbered(2))


@ANY_COMMIT
def test_a_new_step_is_durable_before_an_old_one_goes(module, tmp_path, monkeypatch, commit_file):
    save_steps(module, tmp_path, 1)
    synced, fsync = set(), os.fsync

    def note(descriptor):
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        is_early = path == str(tmp_path) and not (tmp_path / "2/commit_success.txt").exists()
        if (tmp_path / "1/commit_success.txt").exists() and not is_early:
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    with opened(module, tmp_path, keep=1, commit_file=commit_file) as manager:
        manager.save(numbered(2), step=2)
    folders = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    folders.remove(tmp_path / "_SCHEMAGEN_STATISTICS")  # No resume needs it.
    assert names(tmp_path) == ["2"]
    assert [folder for folder in folders if folder.stat().st_ino not in synced] == []


@pytest.mark.slow
def test_a_kill_on_a_nearly_full_disk(tmp_path):
    assert shutil.which("unshare"), "this test mounts a small disk in a namespace of its own"
    script = 'mount -t tmpfs -o size=160m none "$1" && exec "$0" -m tests.support.scenarios small_disk "$1"'
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, sys.executable, tmp_path],
        cwd=REPOSITORY,
        capture_output=True,
        text=True,
        timeout=2 * processes.LAUNCH_SECONDS,
    )
    assert result.stdout == 'RESULT [["3"], ["3"]]\n', result.stderr


def test_a_link_that_loops_beside_a_run_is_in_nobodys_way(module, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    save_steps(module, tmp_path / "run", 1)
    assert_same(module.restore(tmp_path / "run", numbered(0)).state, numbered(1))


NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
int flock(int fd, int operation) { errno = ENOSYS; return -1; }
#define WITHOUT_LOCKS(name) int without_##name(int fd, int command, void *more) __asm__(#name); \\
  int without_##name(int fd, int command, void *more) { \\
    if (command == F_OFD_SETLKW || command == F_OFD_SETLK) { errno = ENOSYS; return -1; } \\
    return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, #name))(fd, command, more); }
WITHOUT_LOCKS(fcntl)
WITHOUT_LOCKS(fcntl64)
"""


@pytest.mark.slow
def test_a_disk_that_cannot_lock(module, tmp_path):
    """As Lustre is without `flock`."""
    library = tmp_path / "no_locks.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NO_LOCKS, text=True, check=True
    )
    code = (
        f"from tests.support.damage import *; save_steps(standard(), {str(tmp_path / 'run')!r}, 1)"
    )
    subprocess.run(
        [sys.executable, "-c", code],
        cwd=REPOSITORY,
        env=os.environ | {"LD_PRELOAD": str(library)},
        check=True,
    )
    assert_same(module.restore(tmp_path / "run", numbered(0)).state, numbered(1))
