"""`average`: the mean of the Params, rounded once."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest

import schemagen
from schemagen.tools.sharing import averaging
from tests.support import damage, history
from tests.support.project import generate, run
from tests.support.states import bits, leaves, other_seed, to_numpy, trained, with_streams_of

WEIGHTS = 'params: Params = Params(under="w")'


def test_params_are_averaged_and_the_rest_is_the_latest(any_layout, tmp_path):
    for step in (1, 2, 3):
        any_layout.save(tmp_path / "a", trained(step), config={"lr": 1}, metrics={"loss": 1.0})
    result = run("average", tmp_path / "a", tmp_path / "b", "--last", "2")
    assert "mean of steps 2, 3" in result.out, result.text
    (info,) = schemagen.steps(tmp_path / "b")
    assert (info.step, info.config, info.metrics) == (3, {"lr": 1}, {})
    assert run("verify", tmp_path / "b").code == 0
    assert "opt_state" not in run("show", tmp_path / "b").out
    with any_layout.open_manager(tmp_path / "c", other_seed) as manager:
        state = manager.restore_or_init(init_from=tmp_path / "b").state
    expected = {}
    second = leaves(trained(2))
    for path, value in leaves(with_streams_of(other_seed(), trained(3))).items():
        if path.endswith(("/kernel", "/bias", "/scale", "/embedding", "/mean", "/var")):
            value = ((to_numpy(value).astype(float) + second[path]) / 2).astype(value.dtype)
        expected[path] = value
    others = [path for path in expected if not path.startswith("model/") or "cache" in path]
    assert bits(leaves(state), others) == bits(expected, others)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_the_mean_is_the_nearest_value_to_the_exact_one(tmp_path, dtype):
    job, kind = generate(WEIGHTS), jnp.dtype(dtype)
    terms = np.random.default_rng(0).standard_normal((3, 400)).astype(kind)
    terms[:, 0] = jnp.finfo(kind).max
    for step, term in enumerate(terms):
        job.save(tmp_path / "a", {"w": term}, step=step)
    schemagen.average(tmp_path / "a", tmp_path / "b", steps=[2, 0, 1])
    mean = job.restore(tmp_path / "b", {"w": np.zeros(400, kind)}).state["w"]
    assert mean[0] == terms[0, 0]
    word = np.dtype(f"u{kind.itemsize}")
    for column, value in zip(terms.T[1:], mean[1:], strict=True):
        exact = sum(Fraction(float(term)) for term in column) / 3
        pattern = int(np.array(value).view(word))
        for neighbour in np.array([max(pattern - 1, 0), pattern + 1], word).view(kind):
            if np.isfinite(float(neighbour)):
                assert abs(Fraction(float(value)) - exact) <= abs(
                    Fraction(float(neighbour)) - exact
                )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.ones(2, np.float32), np.ones(3, np.float32)),
        (np.ones(2, np.float32), np.ones(2, np.float16)),
        ([np.ones(2, np.float32), np.arange(2)], [np.ones(2, np.float32), np.arange(1, 3)]),
    ],
)
def test_steps_whose_leaves_differ_give_no_output(tmp_path, first, second):
    for step, value in enumerate([first, second]):
        generate(WEIGHTS).save(tmp_path / "a", {"w": value}, step=step)
    with pytest.raises(schemagen.MismatchError, match="cannot be averaged"):
        schemagen.average(tmp_path / "a", tmp_path / "b", last=2)
    assert not (tmp_path / "b").exists()


def test_damage_to_any_term_gives_no_output(module, tmp_path):
    damage.save_steps(module, tmp_path / "a", 1, 2)
    damage.flip_largest_chunk(tmp_path / "a/1")
    assert run("average", tmp_path / "a", tmp_path / "b", "--steps", "1, 2").code == 1
    assert not list((tmp_path / "b").rglob("*"))


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--last=3", "only 2 checkpoints"),
        ("--last=0", "from 1 up"),
        ("--steps=1,1", "different checkpoints"),
        ("--steps=1,9", "no step 9"),
        ("--steps=1-2", "takes numbers"),
    ],
)
def test_a_wrong_choice_of_steps_is_named(module, tmp_path, option, cause):
    damage.save_steps(module, tmp_path / "a", 1, 2)
    result = run("average", tmp_path / "a", tmp_path / "b", option)
    assert result.code != 0
    assert cause in result.err


def test_frozen_values_that_the_run_holds_are_written_in(tmp_path):
    history.job().save(tmp_path / "a", history.state(a=1), step=1)
    job = history.job("a")
    with job.open_manager(tmp_path / "a", history.state) as manager:
        state = manager.restore_or_init().state
        for step in (2, 3):
            manager.save(state, step=step)
    schemagen.average(tmp_path / "a", tmp_path / "b", last=2)
    history.assert_holds(job.restore(tmp_path / "b", history.state).state, a=1)


def test_a_step_with_nan_is_named(tmp_path):
    job = generate(WEIGHTS)
    with pytest.warns(schemagen.SchemagenWarning, match="NaN"):
        job.save(tmp_path / "a", {"w": np.array([np.nan])}, step=1)
    job.save(tmp_path / "a", {"w": np.ones(1)}, step=2)
    with pytest.raises(schemagen.MismatchError, match="a/1"):
        schemagen.average(tmp_path / "a", tmp_path / "b", last=2)


def test_a_mean_is_not_written_into_a_run_that_has_optimizer_state(module, tmp_path):
    for step in (1, 2):
        module.save(tmp_path / "source", trained(step), step=step + 10)
    module.save(tmp_path / "run", trained(1), step=1)
    with module.open_manager(tmp_path / "run", other_seed) as manager:
        edits = [schemagen.Drop("model/seen"), schemagen.Add("model/seen")]
        manager.save(manager.restore_or_init(edits=edits).state, step=2)
    with pytest.raises(schemagen.SchemagenError, match="Write to a new folder"):
        schemagen.average(tmp_path / "source", tmp_path / "run", last=2)
    assert [info.step for info in schemagen.steps(tmp_path / "run")] == [1, 2]


def test_steps_with_a_migration_or_an_edit_between_them_have_no_mean(tmp_path):
    swap = '[Rename("a", "z"), Rename("b", "a"), Rename("z", "b")]'
    generate("all: Params = Params()").save(tmp_path, history.state(a=1, b=2), step=1)
    later = generate("all: Params = Params()", f"version=2, migrations={{2: {swap}}}")
    for step, edits in ((2, []), (3, [schemagen.Drop("c"), schemagen.Add("c")])):
        with later.open_manager(tmp_path, history.state) as manager:
            manager.save(manager.restore_or_init(edits=edits).state, step=step)
    for steps, cause in (([1, 2], "a migration"), ([2, 3], "an edit")):
        with pytest.raises(schemagen.MismatchError, match=f"{cause} lies between them"):
            schemagen.average(tmp_path, tmp_path / "mean", steps=steps)


def test_a_mean_beside_a_live_trainer_takes_the_new_latest_steps(tmp_path, monkeypatch):
    def train_once(*arguments, **options):
        monkeypatch.undo()
        manager.save(history.state(a=3), step=3)
        manager.wait()
        return averaging.write_checkpoint(*arguments, **options)

    with history.job().open_manager(tmp_path / "run", history.state, keep=2) as manager:
        for step in (1, 2):
            manager.save(history.state(a=step), step=step)
        manager.wait()
        monkeypatch.setattr(averaging, "write_checkpoint", train_once)
        assert schemagen.average(tmp_path / "run", tmp_path / "mean", last=2).step == 3
    mean = history.job().restore(tmp_path / "mean", history.state).state["a"]
    assert np.array_equal(mean, (history.values(2) + history.values(3)) / 2)
