"""The loop: its numbers, its end, its signals and its warnings."""

import dataclasses
import signal
import threading

import pytest

import schemagen
from tests.support.damage import names, numbered
from tests.support.states import assert_same, make_state, other_seed, train, trained


def opened(module, folder, **options):
    return module.open_manager(folder, lambda: numbered(0), **options)


def test_a_loop_with_four_updates_a_step_goes_on_by_its_own_numbers(module, tmp_path):
    def run(last):
        with module.open_manager(tmp_path, make_state) as manager:
            restored = manager.restore_or_init()
            steps = []
            for step in manager.until(last):
                manager.save(train(restored.state, 4 * step - 4, 4 * step))
                steps.append(step)
        return restored, steps

    assert run(2)[1] == [1, 2]
    restored, steps = run(4)
    assert (restored.number, steps, run(4)[1]) == (2, [3, 4], [])
    assert_same(module.restore(tmp_path, other_seed).state, trained(16))
    repr(restored)
    with pytest.raises(schemagen.UsageError, match=r"is 8.*stands at step 2"):
        _ = restored.step


@pytest.mark.parametrize("number", [2, 3])
def test_a_step_that_is_the_number_or_one_more_is_read_in_silence(module, tmp_path, number):
    module.save(tmp_path, trained(3), step=number)
    restored = dataclasses.replace(module.restore(tmp_path, other_seed), extras={})
    assert (restored.step, restored.number) == (3, number)


def test_the_last_step_is_saved_or_warned_of(module, tmp_path):
    with opened(module, tmp_path / "until", every=100) as manager:
        for step in manager.until(250):
            manager.save(numbered(step) if step % 50 == 0 else None)
    assert names(tmp_path / "until") == ["100", "200", "250"]
    with (
        pytest.warns(schemagen.SchemagenWarning, match="last step, 250") as caught,
        opened(module, tmp_path / "range", every=100) as manager,
    ):
        manager.save(numbered(200), step=200)
        manager.save(numbered(250), step=250)
    assert len(caught) == 1
    with pytest.raises(KeyError), opened(module, tmp_path / "failing", every=100) as manager:
        manager.save(numbered(1), step=1)
        raise KeyError


def test_the_loop_follows_a_rollback_and_a_second_loop_follows_the_first(module, tmp_path):
    steps = []
    with opened(module, tmp_path) as manager:
        for last in (3, 4):
            for step in manager.until(last):
                manager.save(numbered(step))
                steps.append(step)
                if steps == [1, 2, 3]:
                    manager.rollback(1)
    assert steps == [1, 2, 3, 2, 3, 4]


@pytest.mark.parametrize("name", ["SIGUSR1", "usr1", signal.SIGUSR1, int(signal.SIGUSR1), "SIGINT"])
def test_another_signal_means_preemption(module, tmp_path, name):
    number = signal.SIGINT if name == "SIGINT" else signal.SIGUSR1
    before = signal.getsignal(number)
    with opened(module, tmp_path, every=100, signals=[name]) as manager:
        for step in manager.until(50):
            if step == 7:
                signal.raise_signal(number)
            manager.save(numbered(step))
    assert (step, manager.preempted, names(tmp_path)) == (7, True, ["7"])
    assert signal.getsignal(number) is before
    assert_same(module.restore(tmp_path, numbered(0)).state, numbered(7))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"signals": ["SIGUSER1"]}, "did you mean 'SIGUSR1'"),
        ({"signals": ["SIGKILL"]}, "no process can catch"),
        ({"signals": [999]}, "no signal"),
        ({"on_commit": "log"}, "a function"),
    ],
)
def test_bad_options(module, tmp_path, options, says):
    with pytest.raises(schemagen.UsageError, match=says):
        opened(module, tmp_path, **options)


def test_on_commit_hears_of_each_step_once_while_it_is_there(module, tmp_path):
    heard = []

    def on_commit(info):
        assert threading.current_thread() is threading.main_thread()
        assert info in schemagen.steps(tmp_path)
        heard.append((info.step, info.metrics, info.config))

    with opened(
        module, tmp_path, every=2, keep=1, config={"lr": 1}, on_commit=on_commit
    ) as manager:
        for step in manager.until(5):
            manager.save(numbered(step), metrics={"loss": step})
    assert heard == [(step, {"loss": step}, {"lr": 1}) for step in (2, 4, 5)]


def test_an_error_in_on_commit_is_the_callers_and_the_step_stays(module, tmp_path):
    with (
        pytest.raises(ZeroDivisionError),
        opened(module, tmp_path, on_commit=lambda info: 1 / 0) as manager,
    ):
        manager.save(numbered(1), step=1)
    assert_same(module.restore(tmp_path, numbered(0)).state, numbered(1))


def test_an_extra_that_is_left_out_is_warned_of_once(module, tmp_path):
    module.save(tmp_path, numbered(1), step=1, extras={"tracker": "run-7"})
    with opened(module, tmp_path) as manager:
        manager.restore_or_init()
        with pytest.warns(schemagen.SchemagenWarning, match="Step 2 lacks.*'tracker'") as caught:
            for step in manager.until(4):
                manager.save(numbered(step), extras={"tracker": "run-7"} if step == 3 else {})
    assert len(caught) == 1


def test_until_without_a_resume_is_refused_on_a_run_that_has_steps(module, tmp_path):
    module.save(tmp_path, numbered(3), step=3, config={"lr": 1})
    with opened(module, tmp_path, config={"lr": 2}) as manager:
        with pytest.raises(schemagen.UsageError, match=r"stands at step 3.*restore_or_init"):
            manager.until(9)
        with pytest.raises(schemagen.ConfigError, match="lr: 1 there, 2 now"):
            manager.save(numbered(4), step=4)


def test_an_error_in_on_commit_does_not_cost_the_preemption_its_step(module, tmp_path):
    def fail_once(info):
        if info.step == 2:
            raise ConnectionError

    with opened(module, tmp_path, every=2, signals=["SIGUSR1"], on_commit=fail_once) as manager:
        with pytest.raises(ConnectionError):
            manager.save(numbered(2), step=2)
            signal.raise_signal(signal.SIGUSR1)
            manager.save(numbered(3), step=3)
        assert manager.preempted
    assert names(tmp_path) == ["2", "3"]


def test_a_last_step_that_is_never_offered_is_warned_of(module, tmp_path):
    with (
        pytest.warns(schemagen.SchemagenWarning, match="last step, 5"),
        opened(module, tmp_path) as manager,
    ):
        for step in manager.until(5):
            if step % 2 == 0:
                manager.save(numbered(step))


def test_a_step_that_zip_drops_is_warned_of(module, tmp_path):
    with opened(module, tmp_path / "right", every=9) as manager:
        for _ in range(3):
            for _, step in zip("abc", manager.until(9), strict=False):
                manager.save(numbered(step))
    with (
        pytest.warns(schemagen.SchemagenWarning, match="took step 4") as caught,
        opened(module, tmp_path / "wrong", every=9) as manager,
    ):
        for _ in range(3):
            for step, _ in zip(manager.until(9), "abc", strict=False):
                manager.save(numbered(step))
    assert len(caught) == 1
