"""The loop: its numbers, its end, its signals and its warnings."""

import collections
import contextlib
import dataclasses
import gc
import signal
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.training.early_stopping import EarlyStopping

import schemagen
from schemagen import Best
from schemagen.storage import commits
from tests.support import plain_orbax, processes
from tests.support.damage import names, numbered
from tests.support.project import generate, run
from tests.support.states import Bag, assert_same, make_state, other_seed, train, trained


def opened(module, folder, **options):
    return module.open_manager(folder, lambda: numbered(0), **options)


def test_a_loop_with_four_updates_a_step_goes_on_by_its_own_numbers(module, tmp_path):
    def live(last):
        with module.open_manager(tmp_path, make_state) as manager:
            restored = manager.restore_or_init()
            steps = []
            for step in manager.until(last):
                manager.save(train(restored.state, 4 * step - 4, 4 * step))
                steps.append(step)
        return restored, steps

    assert live(2)[1] == [1, 2]
    restored, steps = live(4)
    assert (restored.number, steps, live(4)[1]) == (2, [3, 4], [])
    assert_same(module.restore(tmp_path, other_seed).state, trained(16))
    repr(restored)
    with pytest.raises(schemagen.UsageError, match=r"is 8.*stands at step 2"):
        _ = restored.step


@pytest.mark.parametrize("number", [2, 3])
def test_a_step_that_is_the_number_or_one_more_is_read_in_silence(module, tmp_path, number):
    module.save(tmp_path, trained(3), step=number)
    restored = dataclasses.replace(module.restore(tmp_path, other_seed), extras={})
    assert (restored.step, restored.number) == (3, number)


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
    with (
        pytest.raises(schemagen.Preempted),
        opened(module, tmp_path, every=100, signals=[name]) as manager,
    ):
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
        ({"every": "often"}, "idle"),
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

    with (
        pytest.raises(schemagen.Preempted),
        opened(module, tmp_path, every=2, signals=["SIGUSR1"], on_commit=fail_once) as manager,
    ):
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


class Counting:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1
        return self.position

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def plain():
    return generate("all: Params = Params()")


def at(step, place=jnp.asarray):
    return {"w": place(np.full(4, step, np.float32))}


@pytest.mark.parametrize("saves_every", [1, 2])
def test_a_later_until_cannot_know_what_zip_has_dropped(tmp_path, saves_every):
    with plain().open_manager(tmp_path, at(0), every=9) as manager:
        for step, _ in zip(manager.until(9), "abc", strict=False):
            if step % saves_every == 0:
                manager.save(at(step))
        lacks_step_3 = pytest.warns(schemagen.SchemagenWarning, match="3, was never passed")
        with lacks_step_3 if saves_every == 2 else contextlib.nullcontext():  # noqa: SIM117
            with pytest.raises(schemagen.UsageError, match=r"step 4 .*until\(last, batches\)"):
                manager.until(9)
        last = 4 - saves_every
        assert plain().restore(tmp_path, at(0)).state["w"][0] == last
        assert next(manager.until(9, start=3)) == 4


def test_a_later_until_cannot_know_what_a_break_has_left(tmp_path):
    with plain().open_manager(tmp_path, at(0), every=9) as manager:
        for step in manager.until(9):
            if step == 3:
                break
            manager.save(at(step))
        with pytest.raises(schemagen.UsageError, match="yielded step 3"):
            manager.until(9, start=0)
        assert (names(tmp_path), next(manager.until(9, start=3))) == (["2"], 4)


def test_until_with_batches_trains_each_step_once_and_draws_none_in_vain(tmp_path):
    seen, drawn = [], []
    with plain().open_manager(tmp_path, at(0)) as manager:
        for _ in range(4):
            for step, batch in manager.until(8, (drawn.append(x) or x for x in "abc")):
                seen.append((step, batch))
                if step % 2 == 0:
                    manager.save(at(step))
        with pytest.raises(schemagen.UsageError, match="`batches` must be iterable"):
            manager.until(20, 16)
    assert (seen, "".join(drawn)) == (list(enumerate("abcabcab", 1)), "abcabcab")
    assert names(tmp_path) == ["2", "4", "6", "8"]


@pytest.mark.parametrize("writer", ["manager", "resumed", "local", "orbax"])
def test_force_at_a_saved_number_compares_the_values(module, tmp_path, writer):
    folder = tmp_path / "run"
    if writer == "resumed":
        module.save(folder, trained(2), step=2)
    elif writer == "orbax":
        plain_orbax.save(folder, 2, state=module.to_checkpoint(trained(2)))
    options = {"local_directory": tmp_path / "local", "every": 9} if writer == "local" else {}
    with module.open_manager(folder, other_seed, **options) as manager:
        if manager.restore_or_init().number == 0:
            manager.save(trained(2), step=2)
        with pytest.raises(schemagen.StepError, match=r"(?s)other values.*model/stem/kernel"):
            manager.save(trained(3), step=2, force=True)
        assert manager.save(trained(2), step=2, force=True) == (writer == "local")
        manager.save(trained(3), step=3)
        assert not manager.save(trained(2), step=2, force=True)
    assert_same(module.restore(folder, other_seed, step=2).state, trained(2))


def test_a_break_saves_the_last_step_with_the_position_that_it_had(module, tmp_path):
    data = Counting()
    with module.open_manager(tmp_path, make_state, every=2) as manager:
        state = manager.restore_or_init(extras={"data": data}).state
        for step in manager.until(9):
            next(data)
            manager.save(train(state, step - 1, step), metrics={"loss": step})
            if step == 3:
                next(data)
                break
    restored = module.restore(tmp_path, other_seed)
    assert_same(restored.state, trained(3))
    assert (restored.extras["data"], data.position) == ({"position": 3}, 4)
    assert schemagen.steps(tmp_path)[-1].metrics == {"loss": 3}


@pytest.mark.parametrize("place", [jnp.asarray, np.array])
def test_a_loop_of_ones_own_saves_its_last_step_as_it_was(tmp_path, place):
    with plain().open_manager(tmp_path, at(0, place), every=100) as manager:
        manager.save(state := at(7, place), step=7)
        if place is np.array:
            state["w"] += 1
    assert plain().restore(tmp_path, at(0)).state["w"][0] == 7


class Tokenizer:
    text = ""

    def save(self, folder):
        (folder / "vocab").write_text(self.text)

    def load(self, folder):
        self.text = (folder / "vocab").read_text()


@pytest.mark.parametrize("ending", ["helper", "merge", "files", "exit", "trained on", "generator"])
def test_closing_saves_the_last_step_as_it_was_offered(module, tmp_path, ending):
    tokenizer = Tokenizer()
    tokenizer.text = "abc"
    extras = {"tokenizer": tokenizer} if ending == "files" else {}

    def helper(manager):
        state = manager.restore_or_init(extras=extras).state
        for step in manager.until(9):
            if ending == "merge":
                state = nnx.merge(*nnx.split(state), copy=True)
            manager.save(train(state, step - 1, step))
            if step == 5:
                break
        if ending == "trained on":
            train(state, 5, 6)

    def job():
        with module.open_manager(tmp_path, make_state, every=100) as manager:
            helper(manager)
            gc.collect()
            if ending == "exit":
                sys.exit(0)
            yield

    with contextlib.suppress(SystemExit):
        steps = job()
        next(steps)
        steps.close() if ending == "generator" else list(steps)
    restored = module.restore(tmp_path, other_seed, extras={name: Tokenizer() for name in extras})
    assert_same(restored.state, trained(5))
    assert [extra.text for extra in restored.extras.values()] == ["abc"] * len(extras)


def tied():
    weight = nnx.Param(jnp.zeros(2))
    return {"model": Bag(a=weight, b=weight, beta=0, losses=[], rng=np.random.default_rng(0))}


def test_the_held_step_keeps_its_ties_lists_and_generators(tmp_path):
    def update(model):
        model.a[...] += 1
        model.beta += 1
        model.losses.append(model.rng.random())

    with plain().open_manager(tmp_path, tied, every=9) as manager:
        state = manager.restore_or_init().state
        update(state["model"])
        manager.save(state, step=1)
        update(state["model"])
    with plain().open_manager(tmp_path, tied) as manager:
        model = manager.restore_or_init().state["model"]
    draws = np.random.default_rng(0).random(3).tolist()
    assert (model.a[0], model.b is model.a, model.beta) == (1, True, 1)
    assert [*model.losses, model.rng.random()] == draws[:2]
    assert (state["model"].a[0], state["model"].rng.random()) == (2, draws[2])


def test_only_the_last_offer_is_held(tmp_path):
    with plain().open_manager(tmp_path, lambda: at(0), every=4) as manager:
        offered = []
        for step in manager.until(8):
            manager.save(state := at(step))
            offered.append(weakref.ref(state["w"]))
            del state
            alive = [number for number, array in enumerate(offered, 1) if array() is not None]
            assert alive == ([step] if step % 4 else [])


@pytest.mark.parametrize("change", [None, "changed", "next step", "donated"])
def test_a_last_step_whose_values_are_gone_is_not_saved(tmp_path, change):
    state = at(1) | {"replay": np.ones(1 << 20)}
    lost = pytest.warns(schemagen.SchemagenWarning, match="last step, 1, was not due")
    with lost if change else contextlib.nullcontext():  # noqa: SIM117
        with plain().open_manager(tmp_path, dict(state), every=9) as manager:
            steps = manager.until(9)
            manager.save(state, step=next(steps))
            if change == "changed":
                state["replay"] += 1
            elif change == "next step":
                state["replay"][1] = next(steps)
            elif change == "donated":
                state["w"].delete()
    assert names(tmp_path) == ([] if change else ["1"])


@pytest.mark.parametrize("raised_by", ["until", "save", "close", "the next until", None])
def test_the_code_after_a_preempted_loop_never_runs(tmp_path, raised_by):
    reached = []

    def job():
        with plain().open_manager(tmp_path, at(0), every=9, signals=["SIGUSR1"]) as manager:
            last = 9 if raised_by in ("until", "close") else 2
            for step in range(1, 9) if raised_by == "save" else manager.until(last):
                if step == 2:
                    signal.raise_signal(signal.SIGUSR1)
                manager.save(at(step), step=step)
                if manager.preempted and raised_by == "close":
                    break
            reached.append("the loop's end")
            if raised_by == "the next until":
                reached.extend(manager.until(4))
        reached.append("export")

    with pytest.raises(schemagen.Preempted) if raised_by else contextlib.nullcontext() as caught:
        job()
    assert raised_by is None or caught.value.code == 75
    assert ("export" in reached) == (raised_by is None)
    assert bool(reached) == (raised_by not in ("until", "save"))
    assert plain().restore(tmp_path, at(0)).state["w"][0] == 2


def test_an_error_saves_no_last_step(tmp_path):
    with pytest.raises(KeyError), plain().open_manager(tmp_path, at(0), every=9) as manager:
        manager.save(state := at(1), step=1)
        raise KeyError(state)
    assert names(tmp_path) == []


def test_a_number_that_cannot_be_right_needs_a_start(module, tmp_path):
    plain_orbax.save_tree(tmp_path / "checkpoint_0", module.to_checkpoint(trained(3)))
    for last, expected in ((4, [4]), (5, [5])):
        with module.open_manager(tmp_path, other_seed) as manager:
            state = manager.restore_or_init().state
            if last == 4:
                with pytest.raises(schemagen.UsageError, match=r"until\(4, start=3\)"):
                    manager.until(4)
            assert [
                step for step in manager.until(last, start=3) if manager.save(state)
            ] == expected


@pytest.mark.slow
@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_loop_that_ignores_a_preemption_is_saved_and_ended(tmp_path, in_a_thread):
    assert processes.run_alone("ignoring_sigterm", tmp_path, in_a_thread).code == 75
    assert len(names(tmp_path)) == 1


def test_extras_are_given_once(tmp_path):
    def live(last, given=(), **options):
        extras = {"epoch": 0, **dict(given)}
        with plain().open_manager(tmp_path, at(0)) as manager:
            restored = manager.restore_or_init(extras=extras, **options)
            for step in manager.until(last):
                next(extras.get("data", Counting()))
                manager.save(at(step), extras={"epoch": 7} if step == 1 else None)
        return restored.extras

    live(2, {"data": Counting()})
    extras = live(3, {"data": Counting()})
    assert (extras["epoch"], extras["data"].position) == (7, 3)
    with pytest.raises(schemagen.MismatchError, match=r"fresh=\['data'\]"):
        live(4)
    assert live(4, {"data": Counting()}, fresh=["data"])["data"].position == 1
    assert live(5, fresh=["data", "epoch"]) == live(5) == {"epoch": 0}


def test_the_function_carries_plain_values_and_a_rollback_moves_the_iterator(tmp_path):
    data = Counting()
    with plain().open_manager(tmp_path / "a", at(0)) as manager:
        manager.restore_or_init(extras={"data": data})
        for _ in manager.until(3):
            manager.save(at(next(data)))
        manager.rollback(1)
    assert data.position == 1
    plain().save(tmp_path / "b", at(1), step=1, extras={"epoch": 7})
    plain().save(tmp_path / "b", at(2), step=2)
    assert plain().restore(tmp_path / "b", at(0)).extras == {"epoch": 7}


@pytest.mark.parametrize("fault", ["extra", "state", "step", "folder"])
def test_what_a_save_will_need_is_checked_at_the_first_call(tmp_path, fault):
    plain().save(tmp_path / "run", at(5), step=5)
    (tmp_path / "file").write_text("")
    folder = tmp_path / ("file/run" if fault == "folder" else "run")
    state = at(1) | ({"queue": collections.deque()} if fault == "state" else {})
    with (
        pytest.raises(schemagen.SchemagenError),
        plain().open_manager(folder, at(0), every=1000) as manager,
    ):
        extras = {"x": object() if fault == "extra" else np.float32(0.5)}
        manager.save(state, step=1 if fault == "step" else 6, extras=extras)
        pytest.fail("It was not refused at once.")


def test_a_later_extra_that_cannot_be_stored_does_not_cost_the_step(tmp_path):
    with plain().open_manager(tmp_path, at(0)) as manager:
        manager.save(at(1), step=1, extras={"best": 1})
        with pytest.raises(schemagen.UsageError, match="Step 2 was saved without some extras"):
            manager.save(at(2), step=2, extras={"best": object()})
    assert plain().restore(tmp_path, at(0)).state["w"][0] == 2


@pytest.mark.parametrize("comes", ["with the step", "after it"])
def test_an_evaluations_new_best_is_due(tmp_path, comes):
    losses = {2: 5, 4: 4, 6: 1, 8: 3, 10: 2}
    for last in (5, 11):
        with plain().open_manager(
            tmp_path, at(0), every=4, keep_best=Best("val", mode="min")
        ) as manager:
            manager.restore_or_init()
            for step in manager.until(last):
                if comes == "after it":
                    manager.save(at(step), metrics={"train": 1 / step})
                manager.save(at(step), metrics={"val": losses[step]} if step in losses else {})
        assert names(tmp_path) == (["4", "5"] if last == 5 else ["11", "6"])
    assert plain().restore(tmp_path, at(0), step=Best("val", mode="min")).state["w"][0] == 6


def test_a_metric_that_comes_at_every_step_makes_none_due(tmp_path):
    with plain().open_manager(tmp_path, at(0), every=4, keep=9, keep_best=Best("loss")) as manager:
        for step in manager.until(8):
            manager.save(at(step), metrics={"loss": 1 / step})
    assert names(tmp_path) == ["4", "8"]


def test_metrics_from_another_process_or_for_an_earlier_step_count(tmp_path):
    with plain().open_manager(tmp_path, at(0), keep=2, keep_best=Best("val", 2, "min")) as manager:
        for step in manager.until(6):
            manager.save(at(step))
            if step == 2:
                manager.wait()
                schemagen.add_metrics(tmp_path, 1, {"val": jnp.float32(0.5)})
            if step == 4:
                assert not manager.save(at(step), step=3, metrics={"val": 0.25})
    assert names(tmp_path) == ["1", "3", "5", "6"] and run("verify", tmp_path).code == 0
    assert plain().restore(tmp_path, at(0), step=Best("val", mode="min")).number == 3
    with pytest.raises(schemagen.CheckpointNotFoundError):
        schemagen.add_metrics(tmp_path, 2, {"val": 0})


def test_best_takes_the_mode_that_the_run_is_kept_by(tmp_path):
    plain().open_manager(tmp_path, at(0), keep_best=[Best("val/Loss"), Best("top1_error")]).close()
    for name in ("accuracy", "exact_match", "loss_scale", "wer"):
        with pytest.raises(schemagen.UsageError, match='mode="max"'):
            plain().open_manager(tmp_path, at(0), keep_best=Best(name))
    options = {"keep": 9, "keep_best": Best("accuracy", mode="max")}
    with plain().open_manager(tmp_path, at(0), **options) as manager:
        for step, accuracy in enumerate([0.1, 0.9, 0.5], 1):
            manager.save(at(step), step=step, metrics={"accuracy": accuracy})
    assert plain().restore(tmp_path, at(0), step=Best("accuracy")).number == 2
    assert run("prune", tmp_path, "--keep-best", "accuracy").code == 0
    assert names(tmp_path) == ["2", "3"]


def stopping(seed=0):
    return {
        "model": nnx.Dropout(0.5, rngs=nnx.Rngs(seed)),
        "params": {"w": jnp.full(2, float(seed))},
        "key": jax.random.PRNGKey(seed),
        "rng": np.random.default_rng(seed),
        "stop": EarlyStopping(),
    }


def test_a_warm_start_keeps_what_makes_it_a_run_of_its_own(project):
    project.ok("init", f"{__name__}:stopping", "--name", "job")
    project.ok("build")
    job = project.load()
    job.save("old", stopping(9) | {"stop": EarlyStopping(should_stop=True)}, step=1)
    with job.open_manager("new", lambda: stopping(1)) as manager:
        state, own = manager.restore_or_init(init_from="old").state, stopping(1)
    assert state["params"]["w"][0] == 9 and not state["stop"].should_stop
    assert (state["key"] == own["key"]).all() and state["rng"].random() == own["rng"].random()
    assert (state["model"](jnp.ones(64)) == own["model"](jnp.ones(64))).all()


def with_a_counter():
    return {"w": jnp.ones((2, 2)), "update_count": jnp.float32(0)}


def test_init_takes_no_counter_for_a_weight(project):
    project.ok("init", f"{__name__}:with_a_counter", "--name", "job")
    project.ok("build")
    assert list(project.load().partition(with_a_counter()).aux) == ["update_count"]


def test_idle_saves_whenever_the_last_save_is_committed(tmp_path, monkeypatch):
    released, commit = threading.Event(), commits.ByRename.commit
    monkeypatch.setattr(commits.ByRename, "commit", lambda *x: released.wait(30) and commit(*x))
    with plain().open_manager(tmp_path, at(0), every="idle") as manager:
        while_held = [manager.save(at(step), step=step) for step in (1, 2, 3)]
        released.set()
        manager.wait()
        assert (while_held, manager.save(at(4), step=4)) == ([True, False, False], True)
    assert names(tmp_path) == ["1", "4"]


def test_a_late_metric_costs_no_step_and_ends_no_loop(tmp_path):
    options = {"every": 2, "keep": 1, "signals": ["SIGUSR1"]}
    with plain().open_manager(tmp_path, at(0), **options) as manager:
        for step in manager.until(9):
            manager.save(state := at(step))
            if step == 5:
                for earlier in (2, 4):  # The first is deleted by now.
                    assert not manager.save(state, step=earlier, metrics={"val": 1})
                break
    with (
        pytest.raises(schemagen.Preempted),
        plain().open_manager(tmp_path, at(0), **options) as manager,
    ):
        assert manager.restore_or_init().number == 5
        for step in manager.until(9):
            signal.raise_signal(signal.SIGUSR1)
            manager.save(at(step))
            manager.save(at(step), metrics={"val": 2})
    assert [(info.step, info.metrics) for info in schemagen.steps(tmp_path)] == [(6, {"val": 2})]
