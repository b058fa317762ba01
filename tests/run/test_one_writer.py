"""A run has one writer, and only a resume or a save changes what it records."""

import gc
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import schemagen
from schemagen import Add, Base, Best, Cast, Drop, Resize
from schemagen.storage import commits
from tests.support import linen
from tests.support.damage import names
from tests.support.history import assert_holds, job, lineage_of, state, values
from tests.support.project import generate, run

RESET_B = [Drop("b"), Add("b")]


def opened(folder, *frozen, **options):
    return job(*frozen).open_manager(folder, state, **options)


def save(manager, *steps, **options):
    for step in steps:
        manager.save(state(c=step), step=step, **options)
    manager.wait()


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("resumes", [False, True])
def test_a_second_trainer_is_refused_whatever_its_numbers(tmp_path, resumes):
    with opened(tmp_path, keep=2) as first, opened(tmp_path, keep=2) as second:
        if resumes:
            first.restore_or_init(), second.restore_or_init()
            save(first, 100)
        else:  # It goes on from step 100, so the first is now the one that lags.
            save(first, 100)
            save(second, 101)
            first, second = second, first
        for ours, theirs in ((103, 201), (205, 206)):
            before = stored(tmp_path)
            with pytest.raises(schemagen.StepError, match="A run has one writer"):
                save(second, theirs)
            assert stored(tmp_path) == before
            save(first, ours)
    assert names(tmp_path) == ["103", "205"]


def test_of_two_saves_that_overlap_only_one_is_committed(tmp_path, monkeypatch):
    job().save(tmp_path, state(c=1), step=1)
    arrived, released, commit = threading.Event(), threading.Event(), commits.ByRename.commit

    def held(self, staging):
        arrived.set()
        assert released.wait(30)
        commit(self, staging)

    with opened(tmp_path) as first, opened(tmp_path) as second:
        first.restore_or_init(), second.restore_or_init()
        monkeypatch.setattr(commits.ByRename, "commit", held)
        first.save(state(c=2), step=2)
        assert arrived.wait(30)
        try:
            with pytest.raises(schemagen.StepError, match="Another job is writing 2"):
                save(second, 3)
        finally:
            released.set()
    assert names(tmp_path) == ["1", "2"]


def test_a_trainer_does_not_save_over_a_rollback_from_a_shell(tmp_path):
    with opened(tmp_path) as manager:
        save(manager, 1, 2, 3)
        assert run("rollback", tmp_path, 2).code == 0
        with pytest.raises(schemagen.StepError, match="rolled back to step 2"):
            save(manager, 4)
        assert_holds(manager.restore_or_init().state, c=2)
        save(manager, 3)


def test_each_step_names_its_run_and_its_parent(tmp_path):
    with opened(tmp_path / "run") as manager:
        save(manager, 1, 2)
        manager.rollback(1)
        save(manager, 3)
    job().save(tmp_path / "run", state(), step=4)
    job().save(tmp_path / "other", state(), step=1)
    one, three, four = (lineage_of(tmp_path / "run" / step) for step in "134")
    assert one["run"] == three["run"] == four["run"] != lineage_of(tmp_path / "other/1")["run"]
    assert (three["parent"], four["parent"]) == (one["step"], three["step"])
    assert one["branch"] != three["branch"] == four["branch"]


def test_a_resume_that_decides_nothing_writes_nothing(tmp_path):
    job("a").save(tmp_path, state(a=1), step=1)
    before = stored(tmp_path)
    with opened(tmp_path, "a") as manager:
        assert_holds(manager.restore_or_init().state, a=1)
    assert stored(tmp_path) == before


def test_a_damaged_record_is_named(tmp_path):
    job().save(tmp_path, state(), step=1)
    with opened(tmp_path) as manager:
        manager.restore_or_init(edits=RESET_B)
    (tmp_path / "_SCHEMAGEN_RUN").write_text("{")
    with pytest.raises(schemagen.DamageError, match="_SCHEMAGEN_RUN is damaged"):
        job().save(tmp_path, state(), step=2)
    assert_holds(job().restore(tmp_path, state).state)


def test_an_edit_that_stays_in_the_script_changes_only_what_does_not_fit(tmp_path):
    edits = [Resize("a"), Drop("b"), Add("b")]
    job().save(tmp_path, state(a=1, b=1), step=1)
    for step, size in ((2, 600), (3, 700)):
        target = state() | {"a": np.zeros(size, np.float32)}
        with job().open_manager(tmp_path, target) as manager:
            restored = manager.restore_or_init(edits=edits).state
            assert np.array_equal(restored["a"], np.pad(values(1), (0, size - 512)))
            assert np.array_equal(restored["b"], state()["b"] if step == 2 else values(2))
            manager.save(restored | {"b": values(step)}, step=step)


def test_an_evaluators_edits_do_not_count_as_applied(tmp_path):
    job().save(tmp_path, state(a=1, b=1), step=1)
    before = stored(tmp_path)
    with opened(tmp_path) as evaluator:
        assert_holds(evaluator.restore(edits=RESET_B).state, a=1)
    assert stored(tmp_path) == before
    job().save(tmp_path, state(a=2, b=2), step=2)
    with opened(tmp_path) as manager:
        assert_holds(manager.restore_or_init(edits=RESET_B).state, a=2)


def test_a_leaf_that_is_restored_with_a_cast_and_frozen_needs_no_base(tmp_path):
    def target():
        return state() | {"a": np.zeros(512, jnp.bfloat16)}

    for step in (1, 2):
        job().save(tmp_path, state(a=step), step=step)
    with job("a").open_manager(tmp_path, target) as manager:
        manager.restore(step=1, edits=[Cast("a", "bfloat16")])
        manager.save(manager.restore(edits=[Cast("a", "bfloat16")]).state, step=3)
    restored = job("a").restore(tmp_path, target).state
    assert np.array_equal(restored["a"], values(2).astype(jnp.bfloat16))


def test_training_on_after_a_restore_compares_the_config(tmp_path):
    job().save(tmp_path, state(), step=1, config={"lr": 0.1})
    with opened(tmp_path, config={"lr": 0.5}, every=100) as manager:
        restored = manager.restore()
        with pytest.raises(schemagen.ConfigError, match=r"lr: 0\.1 there, 0\.5 now"):
            manager.save(restored.state, step=2)
    job().save(tmp_path, state(), step=2, config={"lr": 0.5})
    shown = run("show", tmp_path).out
    assert "not compared" in shown.lower() and "Accepted" not in shown


def test_a_rollback_inside_on_commit_is_refused(tmp_path):
    def go_back(info):
        if info.step == 4:
            manager.rollback(2)

    with opened(tmp_path, on_commit=go_back) as manager:
        save(manager, 1, 2, 3)
        with pytest.raises(schemagen.UsageError, match="`rollback` was called inside"):
            save(manager, 4, 5)
    for name in names(tmp_path):
        assert_holds(job().restore(tmp_path / name, state).state, c=int(name))


def test_threads_take_turns(tmp_path):
    def offer(step):
        try:
            return manager.save(state(c=step), step=step)
        except schemagen.StepError:  # The other thread's later step came first.
            return False

    with opened(tmp_path) as manager, ThreadPoolExecutor(2) as threads:
        saved = [step for step, done in enumerate(threads.map(offer, range(30))) if done]
    assert len(saved) >= 15 and names(tmp_path) == sorted(map(str, saved))
    for step in saved:
        assert_holds(job().restore(tmp_path, state, step=step).state, c=step)


def test_a_save_from_a_signal_handler_inside_a_save_is_refused(tmp_path):
    class Interrupting:
        def get_state(self):
            signal.raise_signal(signal.SIGUSR2)
            return {}

        def set_state(self, state): ...

    def handler(*details):
        with pytest.raises(schemagen.UsageError, match="inside the manager's `save`") as caught:
            manager.save(state(c=2), step=2)
        refusals.append(caught.value)

    refusals, before = [], signal.signal(signal.SIGUSR2, handler)
    try:
        with opened(tmp_path) as manager:
            save(manager, 1, extras={"data": Interrupting()})
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert refusals and names(tmp_path) == ["1"]
    assert_holds({path.split("/")[-1]: x for path, x in schemagen.load(tmp_path).items()}, c=1)


def test_prune_spares_the_step_that_a_trainer_goes_back_to(tmp_path):
    class Pruning:
        """It is set while the rollback is under way."""

        def get_state(self):
            return {}

        def set_state(self, state):
            schemagen.prune(tmp_path, keep=1)

    with opened(tmp_path) as manager:
        save(manager, 1, 2, 3, 4, extras={"data": Pruning()})
        assert_holds(manager.rollback(2, extras={"data": Pruning()}).state, c=2)
    assert names(tmp_path) == ["1", "2", "4.rolled-back"]


def test_prune_spares_the_runs_best_steps_and_milestones(tmp_path):
    with opened(tmp_path, keep=9, keep_every=4, keep_best=Best("loss")) as manager:
        for step in range(1, 8):
            save(manager, step, metrics={"loss": abs(step - 2)})
    assert run("prune", tmp_path, "--keep", 2).code == 0
    assert names(tmp_path) == ["2", "4", "6", "7"]
    assert run("prune", tmp_path, "--keep", 2, "--forget-policy").code == 0
    assert names(tmp_path) == ["6", "7"]


@pytest.mark.filterwarnings("ignore:These checkpoints")
@pytest.mark.parametrize("from_a_shell", [False, True])
def test_a_rollback_does_not_forget_what_the_run_keeps(tmp_path, from_a_shell):
    with opened(tmp_path) as manager:
        for step in (1, 2, 3):
            save(manager, step, metrics={"loss": step})
    with opened(tmp_path, keep=9, keep_best=Best("loss")) as manager:
        manager.restore_or_init()
        save(manager, 4, metrics={"loss": 4})
        run("rollback", tmp_path, 3) if from_a_shell else manager.rollback(3)
    with opened(tmp_path, keep=1) as manager:
        manager.restore_or_init()
        save(manager, 4, metrics={"loss": 4})
    assert names(tmp_path) == ["1", "4", "4.rolled-back"]


@pytest.mark.parametrize("borrow", [False, True])
def test_a_fine_tune_outlives_a_base_step_that_its_run_deletes(tmp_path, borrow):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    with opened(base, keep=1) as trainer, opened(tuned, "a", keep=1) as tuner:
        trainer.save(state(a=1), step=1)
        trainer.wait()
        started = tuner.restore_or_init(base=Base(base, borrow=borrow)).state
        for step in (1, 2, 3):
            tuner.save(started | {"c": values(step)}, step=step)
        trainer.save(state(a=2), step=2)
    if borrow:
        assert names(tuned) == ["3"]
        with pytest.raises(schemagen.SchemagenError, match="Its base was"):
            job("a").restore(tuned, state, base=base)
        return
    assert [path.parent.name for path in tuned.glob("*/_frozen")] == ["1"]
    for options in ({}, {"base": base}):  # The script still names its base.
        assert_holds(job("a").restore(tuned, state, **options).state, a=1, c=3)


@pytest.mark.parametrize("values_of_a", [values(2), values(2)[:100], values(2).astype("f2")])
def test_a_leaf_that_is_frozen_with_values_that_no_step_has(tmp_path, values_of_a):
    job().save(tmp_path, state(a=1), step=1)
    for step in (2, 3):
        job("a").save(tmp_path, state() | {"a": values_of_a}, step=step)
    target = state() | {"a": np.zeros_like(values_of_a)}
    assert np.array_equal(job("a").restore(tmp_path, target).state["a"], values_of_a)


def test_a_frozen_leaf_that_changes_with_its_dtype(tmp_path):
    job("a").save(tmp_path, state(a=1), step=1)
    job("a").save(tmp_path, state() | {"a": values(2).astype("f2")}, step=2)
    restored = job("a").restore(tmp_path, state() | {"a": np.zeros(512, "f2")})
    assert np.array_equal(restored.state["a"], values(2).astype("f2"))


def test_a_leaf_is_resized_and_frozen_at_once(tmp_path):
    job().save(tmp_path, state(a=1), step=1)
    for step in (2, 3):
        target = state() | {"a": np.full(600, step, np.float32)}
        with job("a").open_manager(tmp_path, target, keep=1) as manager:
            restored = manager.restore_or_init(edits=[Resize("a")]).state
            assert np.array_equal(restored["a"], np.pad(values(1), (0, 88), constant_values=2))
            manager.save(restored, step=step)


def test_a_large_value_that_is_accepted_at_each_start_does_not_pile_up(tmp_path):
    sizes = []
    for step in range(1, 6):
        config = {"files": [f"part-{step}-{number}" for number in range(5000)]}
        with opened(tmp_path, config=config, keep=1) as manager:
            manager.restore_or_init(accept=["files"])
            save(manager, step)
        sizes.append((tmp_path / f"{step}/_CHECKPOINT_METADATA").stat().st_size)
    assert sizes[-1] < 1.05 * sizes[0]


def test_a_resume_below_the_latest_step_is_refused_before_the_loop(tmp_path):
    with opened(tmp_path) as manager:
        save(manager, 1, 2)
        with pytest.raises(schemagen.StepError, match=r"stands at step 2.*rollback\(1\)"):
            manager.restore_or_init(step=1)
        assert_holds(manager.restore_or_init(step=2).state, c=2)


def test_a_manager_lets_go_of_a_target_that_was_rebound(tmp_path):
    module = generate("all: Aux = Aux()")
    module.save(tmp_path, saved := linen.linen_state(1), step=1)
    current = linen.linen_state(9)
    first = weakref.ref(jax.tree.leaves(current.params)[0])
    with module.open_manager(tmp_path, current) as manager:
        current = manager.restore_or_init().state
        gc.collect()
        assert first() is None
        again = manager.rollback(1).state
    for restored in (current, again):
        assert jax.tree.all(jax.tree.map(np.array_equal, restored.params, saved.params))


def test_a_step_that_is_copied_alone_restores_and_goes_on(tmp_path):
    with opened(tmp_path / "run") as manager:
        save(manager, 1, 2)
        manager.rollback(1)
        save(manager, 3)
    shutil.copytree(tmp_path / "run/3", tmp_path / "copy/3")
    with opened(tmp_path / "copy") as manager:
        assert_holds(manager.restore_or_init().state, c=3)
        save(manager, 4)


def test_the_function_follows_a_save_that_is_still_in_flight(tmp_path):
    with opened(tmp_path) as manager:
        manager.save(state(c=1), step=1)
        job().save(tmp_path, state(c=2), step=2)
    assert lineage_of(tmp_path / "2")["parent"] == lineage_of(tmp_path / "1")["step"]
