"""What a step descends from belongs to the run, whoever writes it."""

import json
import shutil
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import schemagen
from schemagen import Add, Best, Cast, Drop, Rename
from schemagen.checkpoint import manifest as documents
from schemagen.checkpoint.save import fingerprints as frozen
from schemagen.checkpoint.save.fingerprints import fingerprint
from tests.support.damage import flip_largest_chunk, names
from tests.support.history import assert_holds, job, state, values
from tests.support.project import generate, run

RESET_B = [Drop("b"), Add("b")]


def opened(folder, *frozen_leaves, **options):
    return job(*frozen_leaves).open_manager(folder, state(), **options)


def live(folder, frozen_leaves, step, expected, trained, *, metrics=None, **options):
    """One life: it resumes to the `expected` seeds, and saves the `trained` ones."""
    with opened(folder, *frozen_leaves, **options) as manager:
        assert_holds(manager.restore_or_init().state, **expected)
        manager.save(state(**expected | trained), step=step, metrics=metrics)
    return expected | trained


def kept(folder):
    steps = json.loads(run("show", folder, "--format", "json").out)["steps"]
    return {step["step"]: ", ".join(step["kept"]) for step in steps}


@pytest.mark.parametrize("manager_saves", [False, True])
def test_a_final_save_by_the_function_keeps_the_edits_applied(tmp_path, manager_saves):
    job().save(tmp_path, state(a=1, b=1), step=1)
    with opened(tmp_path) as manager:
        assert_holds(manager.restore_or_init(edits=RESET_B).state, a=1)
        if manager_saves:
            manager.save(state(a=2, b=2), step=2)
    job().save(tmp_path, state(a=3, b=3), step=3)
    with opened(tmp_path) as manager:  # Nor does a manager that did not restore lose them.
        manager.save(state(a=4, b=4), step=4)
    with opened(tmp_path) as manager:
        assert_holds(manager.restore_or_init(edits=RESET_B).state, a=4, b=4)


def save_two_steps(folder):
    for step in (1, 2):
        job().save(folder, state(a=step, b=step), step=step)


def test_the_function_does_not_go_on_from_an_earlier_step_that_was_evaluated(tmp_path):
    save_two_steps(tmp_path)
    with opened(tmp_path) as evaluator:
        assert_holds(evaluator.restore(step=1, edits=RESET_B).state, a=1)
    job().save(tmp_path, state(a=3, b=3), step=3)
    with opened(tmp_path) as manager:
        assert_holds(manager.restore_or_init(edits=RESET_B).state, a=3)


def test_a_resume_no_longer_counts_once_the_run_has_another_writers_step(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    save_two_steps(ours)
    job().save(theirs, state(a=3, b=3), step=3)
    with opened(ours) as manager:
        manager.restore_or_init(edits=RESET_B)
    shutil.copytree(theirs / "3", ours / "3")
    job().save(ours, state(a=4, b=4), step=4)
    with opened(ours) as manager:
        assert_holds(manager.restore_or_init(edits=RESET_B).state, a=4)


def test_a_restore_with_edits_does_not_count_as_applying_them(tmp_path):
    with opened(tmp_path) as manager:
        manager.save(state(a=1, b=1), step=1)
        assert_holds(manager.restore(step=1, edits=RESET_B).state, a=1)
        manager.save(state(a=2, b=2), step=2)
        assert_holds(manager.restore_or_init(edits=RESET_B).state, a=2)


def test_a_restore_does_not_restart_the_clock(tmp_path):
    job().save(tmp_path, state(a=1), step=1)
    with opened(tmp_path, every_seconds=0.05) as manager:
        manager.restore_or_init()
        time.sleep(0.06)
        manager.restore()
        assert manager.save(state(a=2), step=2)


def test_freezing_in_two_stages(tmp_path):
    seeds = live(tmp_path, "", 1, {}, {"a": 1, "b": 1, "c": 1}, keep=1)
    seeds = live(tmp_path, "a", 2, seeds, {"b": 2, "c": 2}, keep=1)
    seeds = live(tmp_path, "ab", 3, seeds, {"c": 3}, keep=1)
    seeds = live(tmp_path, "ab", 4, seeds, {"c": 4}, keep=1)
    assert_holds(job("a", "b").restore(tmp_path, state()).state, a=1, b=2, c=4)
    assert kept(tmp_path) == {
        1: "holds Frozen values of step 4",
        2: "holds Frozen values of step 4",
        4: "latest",
    }


def test_two_stages_as_an_earlier_release_recorded_them(tmp_path):
    seeds = live(tmp_path, "", 1, {}, {"a": 1, "b": 1})
    seeds = live(tmp_path, "a", 2, seeds, {"b": 2})
    seeds = live(tmp_path, "ab", 3, seeds, {"c": 3})
    for step in (2, 3):  # It named only the step at which something was last frozen.
        file = tmp_path / f"{step}/_CHECKPOINT_METADATA"
        metadata = json.loads(file.read_text())
        manifest = metadata["custom_metadata"]["schemagen"]
        del manifest["digest"], manifest["notes"]["holders"]
        manifest["notes"]["holder"] = str(step - 1)
        manifest["format"] = 1
        manifest["digest"] = documents.digest(manifest)
        file.write_text(json.dumps(metadata))
    seeds = live(tmp_path, "ab", 4, seeds, {"c": 4}, keep=1)
    assert_holds(job("a", "b").restore(tmp_path, state()).state, **seeds)
    assert names(tmp_path) == ["1", "2", "4"]


def test_unfreezing_keeps_what_a_best_step_needs(tmp_path):
    options = {"keep": 1, "keep_best": Best("loss")}
    seeds = live(tmp_path, "", 1, {}, {"a": 1}, metrics={"loss": 5}, **options)
    seeds = live(tmp_path, "a", 2, seeds, {"b": 2}, metrics={"loss": 1}, **options)
    seeds = live(tmp_path, "", 3, seeds, {"a": 3}, metrics={"loss": 4}, **options)
    seeds = live(tmp_path, "", 4, seeds, {"a": 4}, metrics={"loss": 3}, **options)
    assert names(tmp_path) == ["1", "2", "4"] and run("verify", tmp_path).code == 0
    assert_holds(job().restore(tmp_path, state(), step=Best("loss")).state, a=1, b=2)

    without = shutil.copytree(tmp_path, tmp_path / "without")
    flip_largest_chunk(without / "1")
    assert "step 1 holds the values of 1 leaf" in run("verify", without / "2").out
    shutil.rmtree(without / "1")
    result = run("verify", without)
    assert (result.code, "step 1 held the values" in result.out) == (1, True)
    with pytest.raises(schemagen.MismatchError, match="Step 1 of the run held Frozen values"):
        job().restore(without, state(), step=2)

    live(tmp_path, "", 5, seeds, {}, metrics={"loss": 0}, **options)
    assert names(tmp_path) == ["5", "without"]


def test_a_base_is_unfrozen_and_the_script_goes_on_passing_it(tmp_path):
    job().save(base := tmp_path / "base", state(a=7), step=9)
    for step, frozen_leaves in enumerate(["a", "", ""], 1):
        with opened(tmp_path / "run", *frozen_leaves) as manager:
            restored = manager.restore_or_init(base=base)
            assert np.array_equal(restored.state["a"], values(7))
            manager.save(restored.state, step=step)


def test_frozen_values_are_found_through_a_rename_and_a_cast(tmp_path):
    def renamed():
        return {"z": np.zeros(512, jnp.bfloat16), "b": values(0)}

    later = generate('z: Frozen = Frozen(under="z")\nb: Params = Params(under="b")')
    edits = [Rename("a", "z"), Cast("z", "bfloat16"), Drop("c")]
    job().save(tmp_path, state(a=1), step=1)
    for step in (2, 3):
        with later.open_manager(tmp_path, renamed(), keep=1) as manager:
            restored = manager.restore_or_init(edits=edits)
            assert np.array_equal(restored.state["z"], values(1).astype(jnp.bfloat16))
            manager.save(restored.state, step=step)
    assert names(tmp_path) == ["1", "3"]


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("writer", ["the same manager", "after a resume", "the function"])
def test_a_frozen_leaf_that_has_changed_is_refused(tmp_path, writer, place):
    before = jax.tree.map(place, state())
    changed = before | {"a": -before["a"]}
    with opened(tmp_path, "a", keep=1) as manager:
        manager.save(before, step=1)
        manager.wait()
        with opened(tmp_path, "a") as second, pytest.raises(schemagen.StateError) as caught:
            if writer == "the function":
                job("a").save(tmp_path, changed, step=2)
            elif writer == "after a resume":
                second.restore_or_init()
                second.save(changed, step=2)
            else:
                manager.save(changed, step=2)
        assert caught.value.problems == ("a",) and names(tmp_path) == ["1"]
        assert manager.save(before, step=2)


def test_an_unchanged_base_leaves_its_device_once(tmp_path, monkeypatch):
    moved, checksum = [], frozen.checksum_in_place
    monkeypatch.setattr(frozen, "checksum_in_place", lambda x: moved.append(len(x)) or checksum(x))
    current = jax.tree.map(jnp.asarray, state())
    with opened(tmp_path, "a", "b") as manager:
        for step in range(4):
            current = jax.tree.map(jnp.copy, current)
            manager.save(current, step=step)
    assert moved == [2]


@pytest.mark.parametrize("dtype", ["bool", "int4", "uint8", "float8_e5m2", "bfloat16", "complex64"])
def test_a_fingerprint_sees_a_change_and_a_swap(dtype):
    rows = [[0, 1, 0, 1], [0, 1, 0, 1], [0, 1, 1, 1], [1, 0, 0, 1]]
    first, same, changed, swapped = (int(fingerprint(jnp.array(x).astype(dtype))) for x in rows)
    assert first == same and len({first, changed, swapped}) == 3


@pytest.mark.parametrize("whole_run", [False, True])
def test_a_deleted_base_is_named(tmp_path, whole_run):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    job().save(base, state(a=7), step=70)
    with opened(tuned, "a") as manager:
        manager.save(manager.restore_or_init(base=base).state, step=1)
    assert f"Base: {base / '70'} (step 70)" in run("show", tuned).out
    job().save(base, state(a=8), step=80)
    shutil.rmtree(base if whole_run else base / "70")
    with opened(tuned, "a") as manager, pytest.raises(schemagen.SchemagenError) as caught:
        manager.restore_or_init(base=base)
    assert f"Its base was {base / '70'} (step 70)" in str(caught.value)


def test_bests_and_milestones_outlive_their_options(tmp_path):
    with opened(tmp_path, keep=2, keep_every=2, keep_best=Best("loss")) as manager:
        for step in range(1, 6):
            manager.save(state(a=step), step=step, metrics={"loss": step})
    job().save(tmp_path, state(a=6), step=7)
    for steps in ((8, 9, 10), (11,)):
        with (
            pytest.warns(schemagen.SchemagenWarning) as caught,
            opened(tmp_path, keep=1) as manager,
        ):
            for step in steps:
                manager.save(state(a=step), step=step, metrics={"loss": 0})
        assert len(caught) == 1 and "1: best loss under earlier options" in str(caught[0].message)
    assert list(kept(tmp_path)) == [1, 2, 4, 11]
    with opened(tmp_path, keep_every=4, keep_best=Best("loss")) as manager:
        manager.save(state(a=12), step=12)
    assert list(kept(tmp_path)) == [4, 11, 12]


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("masked", "series", "way_back"),
    [
        (0, [1, np.inf, np.nan, np.nan], "1"),
        (3, [1, np.inf, np.inf, np.nan], "1"),
        (3, [1, 2, np.nan, np.nan], "2"),
    ],
)
def test_the_way_back_has_no_new_infinity(tmp_path, masked, series, way_back, restarts):
    manager = opened(tmp_path, keep=1)
    for step, value in enumerate(series, 1):
        current = state()
        current["a"][:masked] = -np.inf
        current["a"][9] = value
        manager.save(current, step=step)
        if restarts:
            manager.close()
            manager = opened(tmp_path, keep=1)
            manager.restore_or_init()
    manager.close()
    assert names(tmp_path) == [way_back, "4"]


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_a_mask_that_is_unfrozen_is_no_divergence(tmp_path):
    def masked(**seeds):
        return state(**seeds) | {"a": np.full(512, -np.inf, np.float32)}

    job("a").save(tmp_path, masked(), step=1)
    with job().open_manager(tmp_path, masked(), keep=1) as manager:
        manager.restore_or_init()
        manager.save(masked(b=2), step=2)
        manager.save(masked(b=3), step=3)
        manager.save(masked() | {"b": values(4) * np.nan}, step=4)
    assert names(tmp_path) == ["3", "4"]


def test_a_base_that_changes_before_the_first_save_is_refused(tmp_path):
    job().save(tmp_path / "base", state(a=7), step=1)
    with opened(tmp_path / "run", "a") as manager:
        started = manager.restore_or_init(base=tmp_path / "base").state
        with pytest.raises(schemagen.StateError, match="have changed"):
            manager.save(started | {"a": started["a"] * 2}, step=1)


def test_a_resume_swaps_a_base(tmp_path):
    job("a").save(tmp_path, state(a=1), step=1)
    with job("a").open_manager(tmp_path, state(a=2)) as manager:
        swapped = manager.restore_or_init(edits=[Drop("a"), Add("a")]).state
    job("a").save(tmp_path, swapped, step=2)
    assert_holds(job("a").restore(tmp_path, state()).state, a=2)


def test_an_edit_that_was_undone_applies_again_and_old_steps_go(tmp_path):
    without_c = {name: state()[name] for name in "ab"}
    dropping = (without_c, [Drop("c")])
    stages = [(state(), []), dropping, (state(), [Add("c")]), dropping]
    for stage, (target, edits) in enumerate(stages):
        for step in (2 * stage + 1, 2 * stage + 2):
            with job().open_manager(tmp_path, dict(target), keep=2) as manager:
                manager.save(manager.restore_or_init(edits=edits).state, step=step)
    assert names(tmp_path) == ["7", "8"]


def test_holders_serve_only_and_a_warm_start(tmp_path):
    seeds = live(tmp_path / "first", "", 1, {}, {"a": 1})
    live(tmp_path / "first", "a", 2, seeds, {"b": 2})
    assert_holds(job("a").restore(tmp_path / "first", state(), only=["b"]).state, a=1, b=2)
    for step in (1, 2):
        with opened(tmp_path / "second", "a") as manager:
            restored = manager.restore_or_init(init_from=tmp_path / "first")
            assert_holds(restored.state, a=1, b=2)
            manager.save(restored.state, step=step)
