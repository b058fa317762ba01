"""What both kinds of object store must do alike."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import schemagen
from schemagen.checkpoint import writer
from schemagen.storage.files import locate
from tests.support import bucket, processes
from tests.support.bucket import control, objects
from tests.support.damage import numbered, save_steps
from tests.support.project import REPOSITORY, generate, run
from tests.support.states import assert_same

RUN = f"{bucket.URL}/run"
MANY_LOGS = {f"logs/{number}.txt": b"x" for number in range(260)}  # Over one short listing.


def resume(module):
    with module.open_manager(RUN, lambda: numbered(0)) as manager:
        return manager.restore_or_init()


def put_folder_objects(step):
    for name in ("", "state/", "state/d/", "state/empty/"):
        bucket.put_folder_object(f"run/{step}/{name}")


def contents(place):
    return {name: (place / name).read() for name in place.walk()}


@pytest.mark.floors
def test_a_large_file_is_stored_and_read_in_ranges():
    data = np.random.default_rng(0).bytes(33 << 20)  # Both clients send this much in parts.
    file = locate(f"{RUN}/weights")
    file.write_with(lambda path: Path(path).write_bytes(data))
    assert file.walk()[""].size == len(data)
    for start, stop in ((0, 1), (5, 70_000), (len(data) - (2 << 20), len(data))):
        assert file.read_range(start, stop) == data[start:stop]
    with pytest.raises(schemagen.StorageError, match="cut short"):
        file.read_range(len(data) - 1, len(data) + 1)


def test_a_file_is_told_from_a_folder_and_from_nothing():
    place = locate(RUN)
    place.write({"a": b"", "a.b": b"xy", "ab/c": b"z"})
    assert place.list() == {"a": False, "a.b": False, "ab": True}
    assert [list((place / name).walk()) for name in ("a", "a.", "ab")] == [[""], [], ["c"]]
    assert [(place / name).read(1) for name in ("a", "a.b", "ab", "b")] == [b"", b"x", None, None]


def test_a_folder_of_many_files_is_listed_whole():
    place = locate(f"{bucket.URL}/many")
    place.write(MANY_LOGS | {"z": b"x"})
    assert place.list() == {"logs": True, "z": False}
    for _ in range(2):  # The second time, it is known to be large.
        assert len((place / "logs").list()) == len(MANY_LOGS)
    (place / "logs").remove()
    bucket.put_folder_object("many/logs/emptied/")
    assert (place / "logs").list() is None


@pytest.mark.parametrize("path", [bucket.URL, f"{bucket.URL}/lr[0.1] 50% #1 a+b?&é"])
def test_a_run_at_the_top_of_a_bucket_or_under_an_odd_name(module, path):
    with module.open_manager(path, lambda: numbered(0), keep=2) as manager:
        manager.restore_or_init()
        for step in (1, 2, 3):
            manager.save(numbered(step), step=step)
        assert_same(manager.rollback(2).state, numbered(2))
    assert sorted(locate(path).list()) == [
        "2",
        "3.rolled-back",
        "_SCHEMAGEN_RUN",
        "_SCHEMAGEN_STATISTICS",
    ]


@pytest.mark.parametrize("kind", ["move", "delete"] if bucket.IS_S3 else ["move"])
@pytest.mark.parametrize("skip", [0, 2])
def test_a_move_whose_reply_is_lost_loses_nothing(kind, skip):
    files = {"a": b"1", "d/b": b"22", "last": b"333"}
    old, new = locate(f"{RUN}/old"), locate(f"{RUN}/new")
    old.write(files)
    control("fault", status=503, kind=kind, skip=skip, takes_effect=True)
    old.move_files(new, last="last")
    assert (control("counts")["faulted"], old.list(), contents(new)) == (1, None, files)


def test_a_claim_whose_reply_is_lost_is_still_ours(module):
    control("fault", status=503, kind="write", path="CLAIM", takes_effect=True)
    save_steps(module, RUN, 1)
    assert control("counts")["faulted"] == 1
    assert_same(resume(module).state, numbered(1))


def test_an_upload_that_fails_once_after_all_the_patience_is_tried_again(module):
    # The patience is 1 s here. TensorStore does not retry a 401 by itself.
    control("fault", status=401, kind="write", path="ocdbt.process_0.*/d/", delay=1.5)
    save_steps(module, RUN, 1)
    assert control("counts")["faulted"] == 1
    assert_same(resume(module).state, numbered(1))


@pytest.mark.parametrize(("status", "count", "uploads"), [(503, 6, 1), (401, 1, 2)])
def test_an_upload_that_fails_leaves_no_second_copy(monkeypatch, status, count, uploads):
    monkeypatch.setattr(writer, "_FILE_BYTES", 1 << 16)
    monkeypatch.setenv("SCHEMAGEN_RETRY_SECONDS", "10")
    job, rng = generate("all: Aux = Aux()"), np.random.default_rng(0)
    state = list(rng.standard_normal((8, 1 << 14), np.float32))
    # No name is known in advance, so this strikes the uploads of whichever files come last.
    control("fault", status=status, count=count, kind="write", path="process_0.*/d/", skip=7)
    job.save(RUN, state, step=1)
    sent = [x for x in control("requests") if re.match("P.*process_0.*/d/", x)]
    assert control("counts")["faulted"] == count and len(set(sent)) <= 9 * uploads
    assert sum(file.size for file in locate(RUN).walk().values()) < 1.1 * np.array(state).nbytes
    assert np.array_equal(job.restore(RUN, list(np.zeros_like(state))).state, state)


def test_only_whole_folders_are_listed(module):
    """An S3 directory bucket refuses any other prefix."""
    with module.open_manager(RUN, lambda: numbered(0), keep=1) as manager:
        manager.restore_or_init()
        for step in (1, 2):
            manager.save(numbered(step), step=step)
    assert list(locate(f"{RUN}/2/commit_success.txt").walk()) == [""]
    prefixes = re.findall(r"prefix=([^&\n]+)", "\n".join(control("requests")))
    assert prefixes and [prefix for prefix in prefixes if not prefix.endswith("/")] == []


def test_an_unfinished_step_with_folder_objects_does_not_block_a_resume(module):
    save_steps(module, RUN, 2, 3)
    locate(f"{RUN}/3/commit_success.txt").remove()
    put_folder_objects(3)
    with pytest.warns(schemagen.SchemagenWarning, match="never committed"):
        assert_same(resume(module).state, numbered(2))
    assert not objects("run/3/")
    save_steps(module, RUN, 3)
    assert_same(resume(module).state, numbered(3))


def test_folders_that_hold_no_file_are_no_steps(module):
    for name in ("1", "2.damaged"):
        put_folder_objects(name)
    assert resume(module).step == 0
    save_steps(module, RUN, 1)
    put_folder_objects(5)
    assert_same(resume(module).state, numbered(1))
    assert run("verify", RUN).code == 0


def test_nor_are_they_in_a_run_of_many_files(module):
    locate(RUN).write(MANY_LOGS)
    put_folder_objects(1)
    assert resume(module).step == 0
    save_steps(module, RUN, 1)
    put_folder_objects(5)
    assert_same(resume(module).state, numbered(1))


def test_a_step_with_folder_objects_is_deleted_whole(module):
    with module.open_manager(RUN, lambda: numbered(0), keep=1) as manager:
        manager.save(numbered(1), step=1)
        manager.wait()
        put_folder_objects(1)
        manager.save(numbered(2), step=2)
    assert (set(locate(RUN).list()), objects("run/1/")) == ({"2", "_SCHEMAGEN_STATISTICS"}, {})


def test_a_folder_object_that_cannot_be_deleted_blocks_nothing(module):
    save_steps(module, RUN, 1, 2)
    put_folder_objects(2)
    control("fault", status=409, count=10**6, kind="delete", path=r"/(\?|$)")
    assert run("rollback", RUN, 1).code == 0
    assert control("counts")["faulted"] > 0
    assert_same(resume(module).state, numbered(1))
    module.save(RUN, numbered(7), step=2)
    assert_same(resume(module).state, numbered(7))


def test_a_finding_names_its_step_by_url(module):
    save_steps(module, RUN, 1, 2)
    step = locate(f"{RUN}/2")
    step.write({name: bytes(file.size) for name, file in step.walk().items() if "/d/" in name})
    text, document = run("verify", RUN), run("verify", RUN, "--format", "json")
    assert (text.code, document.code) == (1, 1)
    assert any(line.startswith(f"{RUN}/2:") for line in text.out.splitlines())
    assert json.dumps(f"{RUN}/2") in document.out


def test_a_path_that_is_returned_is_a_url_and_can_be_passed_back(module):
    save_steps(module, RUN, 1)
    (info,) = schemagen.steps(RUN)
    restored = module.restore(info.path, numbered(0))
    assert str(info.path) == os.fspath(restored.path) == f"{RUN}/1"
    assert_same(restored.state, numbered(1))
    assert_same(module.restore(restored.path.parent, numbered(0)).state, numbered(1))


def test_a_save_ends_during_exit_and_prints_nothing(module):
    code, _, err = processes.run_alone("exit_without_close", RUN, "kept")
    printed = [line for line in err.splitlines() if "TOKEN_FOR_TESTING" not in line]
    assert (code, printed) == (0, [])
    restored = module.restore(RUN, numbered(0, 1 << 22))
    assert_same(restored.state, numbered(2, 1 << 22))


def test_files_move_and_upload_during_exit():
    locate(RUN).write({"old/a": b"1", "old/b": b"2"})
    script = """
import atexit, pathlib, sys
from schemagen.storage.files import locate
run = locate(sys.argv[1])
run.list()
atexit.register((run / "old").move_files, run / "new", "b")
atexit.register((run / "c").write_with, lambda path: pathlib.Path(path).write_bytes(b"3"))
"""
    command = [sys.executable, "-c", script, RUN]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert contents(locate(RUN)) == {"new/a": b"1", "new/b": b"2", "c": b"3"}
