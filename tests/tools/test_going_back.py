"""`follow` while a run goes back, and `Best` where there is nothing to choose from."""

import pytest

import schemagen
from schemagen.storage import names
from schemagen.storage.run import Run
from tests.support.damage import numbered, save_steps
from tests.support.project import run


@pytest.fixture
def saved(module, tmp_path):
    save_steps(module, tmp_path, 10, 20, 30)
    return tmp_path


def roll_back(directory, step):
    assert run("rollback", directory, step).code == 0


def caught_up(directory):
    following = schemagen.follow(directory, timeout=0)
    assert [next(following) for _ in range(3)] == [10, 20, 30]
    return following


@pytest.mark.parametrize("anew", [[], [20], [20, 30], [15, 25, 40], [40]], ids=str)
@pytest.mark.parametrize("uses_after", [False, True])
def test_follow_yields_what_is_saved_anew(module, saved, anew, uses_after):
    following = schemagen.follow(saved, after=30, timeout=0) if uses_after else caught_up(saved)
    roll_back(saved, 10)
    save_steps(module, saved, *anew)
    assert list(following) == anew


def test_follow_through_several_rollbacks(module, saved):
    following = caught_up(saved)
    roll_back(saved, 10)
    save_steps(module, saved, 20)
    assert next(following) == 20
    for _ in range(2):
        roll_back(saved, 10)
        save_steps(module, saved, 15, 20)
    assert list(following) == [15, 20]


def test_follow_begins_after_a_step_that_has_been_rolled_back(module, saved):
    roll_back(saved, 10)
    save_steps(module, saved, 20)
    assert list(schemagen.follow(saved, after=30, timeout=0)) == [20]
    assert list(schemagen.follow(saved, after=20, timeout=0)) == []
    assert list(schemagen.follow(saved, timeout=0)) == [10, 20]


def test_follow_waits_for_a_step_that_the_run_has_not_reached(module, saved):
    roll_back(saved, 10)
    following = schemagen.follow(saved, after=50, timeout=0)
    save_steps(module, saved, 40, 50, 60)
    assert list(following) == [60]


def test_follow_yields_no_old_step_in_the_middle_of_a_rollback(saved):
    followers = [caught_up(saved), schemagen.follow(saved, after=30, timeout=0)]
    (saved / "20").rename(saved / "20.rolled-back")
    assert [list(following) for following in followers] == [[], []]


def test_follow_notices_a_rollback_while_it_is_behind(module, saved):
    following = schemagen.follow(saved, timeout=0)
    assert [next(following), next(following)] == [10, 20]
    roll_back(saved, 10)
    save_steps(module, saved, 20, 30)
    assert list(following) == [20, 30]


def test_follow_yields_the_step_that_replaces_a_damaged_one(module, saved):
    following = caught_up(saved)
    in_place = Run(saved, commit_file=True)
    in_place.commits.set_aside(in_place.place / "30", names.DAMAGED)
    module.save(saved, numbered(31), step=30, commit_file=True)
    assert list(following) == [30]


def test_best_of_one_checkpoint_is_refused(module, tmp_path):
    module.save(tmp_path / "run", numbered(1), step=1, metrics={"loss": 0.5})
    best, step = schemagen.Best("loss"), tmp_path / "run/1"

    def through_a_manager(method):
        with module.open_manager(step, numbered(0)) as manager:
            getattr(manager, method)(step=best)

    def as_a_warm_start():
        with module.open_manager(tmp_path / "new", numbered(0)) as manager:
            manager.restore_or_init(init_from=schemagen.Base(step, step=best))

    for call in (
        lambda: module.restore(step, numbered(0), step=best),
        lambda: module.restore(step / "state", numbered(0), step=best),
        lambda: schemagen.load(step, step=best),
        lambda: through_a_manager("restore"),
        lambda: through_a_manager("rollback"),
        as_a_warm_start,
    ):
        with pytest.raises(schemagen.UsageError, match="is one checkpoint"):
            call()
