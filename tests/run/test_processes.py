"""Processes that are killed, preempted, out of disk or careless."""

import json
import subprocess

import pytest

from tests.support import processes
from tests.support.damage import kill_campaign, numbered
from tests.support.states import assert_same

pytestmark = pytest.mark.slow


def assert_resumes_at(module, directory, step, **size):
    restored = module.restore(directory, numbered(0, **size))
    assert restored.step == step
    assert_same(restored.state, numbered(step, **size))


@pytest.mark.parametrize("commit_file", [False, True])
def test_sigkill_during_back_to_back_saves(tmp_path, commit_file):
    assert kill_campaign(tmp_path, 3, commit_file)["resumed exactly"] == 3


def test_sigterm_without_jax_distributed(module, tmp_path):
    with processes.start("until_preempted", tmp_path, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.terminate()
            assert process.wait(processes.LAUNCH_SECONDS) == 75
        finally:
            process.kill()
        assert_resumes_at(module, tmp_path, int(process.stdout.read().split()[1]))


@pytest.mark.parametrize("how", ["dropped", "kept"])
def test_an_exit_without_close_finishes_the_save(module, tmp_path, how):
    code, _, err = processes.run_alone("exit_without_close", tmp_path, how)
    assert code == 0, err
    assert_resumes_at(module, tmp_path, 2, size=1 << 22)


def test_an_exit_after_a_failed_save_is_not_zero(module, tmp_path):
    code, _, err = processes.run_alone("exit_without_close", tmp_path, "failing")
    assert (code, "the last save failed" in err) == (1, True)
    assert_resumes_at(module, tmp_path, 1, size=1 << 22)


def test_a_failed_write_raises_at_the_next_call_and_keeps_the_last_good_step(module, tmp_path):
    code, out, err = processes.run_alone("failed_write", tmp_path)
    assert code == 0, err
    result = json.loads(out.removeprefix("RESULT"))
    assert result.pop("error").startswith("StorageError: Cannot save step 4")
    assert result == {"latest": 2, "left": ["2"], "saved again": True}
    assert_resumes_at(module, tmp_path, 4)


@pytest.mark.parametrize("where", ["save", "wait"])
def test_ctrl_c_that_is_caught_loses_no_save(module, tmp_path, where):
    code, out, err = processes.run_alone("interrupted", tmp_path, where)
    assert (code, out) == (0, 'RESULT {"caught": true, "saved": ["1"]}\n'), err
    assert_resumes_at(module, tmp_path, 1, size=1 << 24)


def test_terminate_ends_forked_workers(module, tmp_path):
    code, out, err = processes.run_alone("forked_workers", tmp_path)
    assert (code, out) == (
        0,
        'RESULT {"exit codes": [-15], "saved": true, "preempted": false}\n',
    ), err
    assert_resumes_at(module, tmp_path, 2)


def test_sigterm_after_the_last_save_ends_the_process_once_it_is_committed(module, tmp_path):
    assert processes.run_alone("late_sigterm", tmp_path).code == -15
    assert_resumes_at(module, tmp_path, 1)


def test_a_failed_save_in_a_forked_child_that_never_closes_is_reported(tmp_path):
    code, out, err = processes.run_alone("careless_child", tmp_path)
    assert (code, out, "the last save failed" in err) == (0, "RESULT 1\n", True), err
