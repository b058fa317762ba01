"""`copy`: the result is an ordinary step that stands alone."""

import json
import shutil
import subprocess
import sys
import time
import warnings

import grain
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save_file

import schemagen
from tests.checkpoint.other_writers.test_real_checkpoints import FOLDERS, ROOT
from tests.support import damage, history, plain_orbax
from tests.support.linen import linen_state, trained_linen
from tests.support.project import generate, run, standard
from tests.support.states import (
    assert_same,
    assert_same_arrays,
    bits,
    files,
    leaves,
    other_seed,
    trained,
    tree_leaves,
    with_streams_of,
)


def manifest(step):
    return json.loads((step / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]["schemagen"]


def test_a_copy_is_the_same_step_for_schemagen_and_for_orbax(any_layout, tmp_path):
    source, out = tmp_path / "a", tmp_path / "b"
    options = {"extras": {"epoch": 2}, "metrics": {"loss": 0.5}, "config": {"lr": 0.1}}
    any_layout.save(source, trained(), **options)
    info = schemagen.copy(source, out)
    assert (info.step, info.metrics, info.config) == (3, {"loss": 0.5}, {"lr": 0.1})
    assert manifest(out / "3")["leaves"] == manifest(source / "3")["leaves"]
    assert manifest(out / "3")["format"] == 4
    assert run("verify", out).code == run("diff", source, out).code == 0
    restored = any_layout.restore(out, other_seed)
    assert_same(restored.state, trained())
    assert restored.extras == {"epoch": 2}
    items = [path.parent.name for path in source.glob("3/*/_METADATA")]
    for item in items:
        ours, theirs = out / "3" / item, source / "3" / item
        assert plain_orbax.structure(ours) == plain_orbax.structure(theirs)
        read = plain_orbax.read_tree
        assert_same_arrays(tree_leaves(read(ours)), tree_leaves(read(theirs)))


def test_plain_orbax_restores_a_copy_into_a_target(module, tmp_path):
    module.save(tmp_path / "a", trained())
    schemagen.copy(tmp_path / "a/3", tmp_path / "b")
    tree = plain_orbax.restore(tmp_path / "b", 3, state=module.to_checkpoint(other_seed()))["state"]
    assert_same(module.from_checkpoint(tree, other_seed), trained())


def test_a_train_state_and_its_iterator(module, tmp_path):
    def make_data():
        return iter(grain.MapDataset.range(9).to_iter_dataset())

    data = make_data()
    next(data)
    module.save(tmp_path / "a", trained_linen(), extras={"data": data})
    schemagen.copy(tmp_path / "a", tmp_path / "b")
    restored = module.restore(tmp_path / "b", linen_state(9), extras={"data": make_data()})
    assert_same_arrays(tree_leaves(restored.state), tree_leaves(trained_linen()))
    assert next(restored.extras["data"]) == 1
    assert damage.names(tmp_path / "b/3/data") == damage.names(tmp_path / "a/3/data")


def test_only_leaves_the_optimizer_out_and_still_starts_a_run(any_layout, tmp_path):
    any_layout.save(tmp_path / "a", trained())
    result = run("copy", tmp_path / "a", tmp_path / "b", "--only", "params, aux")
    assert result.code == 0, result.text
    assert manifest(tmp_path / "b/3")["collections"] == {"nnx_aux": "Aux", "params": "Params"}
    assert run("verify", tmp_path / "b").code == 0
    with any_layout.open_manager(tmp_path / "c", other_seed) as manager:
        started = manager.restore_or_init(init_from=tmp_path / "b").state
    assert_same(
        {"model": started["model"]}, {"model": with_streams_of(other_seed(), trained())["model"]}
    )
    with pytest.raises(schemagen.MismatchError, match="optimizer"):
        any_layout.restore(tmp_path / "b", other_seed)


def test_an_unknown_collection_is_named(module, tmp_path):
    module.save(tmp_path / "a", trained())
    with pytest.raises(schemagen.UsageError, match=r"no collection 'parms'.*params"):
        schemagen.copy(tmp_path / "a", tmp_path / "b", only=["parms"])
    assert not (tmp_path / "b").exists()


@pytest.fixture
def tuned(tmp_path):
    """A run whose `a` is Frozen from a base, and whose `b` was frozen after step 1."""
    history.job().save(tmp_path / "base", history.state(a=1), step=7)
    with history.job("a").open_manager(tmp_path / "run", history.state) as manager:
        state = manager.restore_or_init(base=tmp_path / "base").state
        manager.save(state | {"b": history.values(2)}, step=1)
    with history.job("a", "b").open_manager(tmp_path / "run", history.state) as manager:
        state = manager.restore_or_init(base=tmp_path / "base").state
        manager.save(state | {"c": history.values(3)}, step=2)
    return tmp_path / "run"


def test_frozen_values_are_written_in_and_training_goes_on(tuned, tmp_path):
    out, job = tmp_path / "out", history.job("a", "b")
    schemagen.copy(tuned, out, base=tmp_path / "base")
    shutil.rmtree(tuned)
    shutil.rmtree(tmp_path / "base")
    assert run("verify", out).code == 0
    history.assert_holds(job.restore(out, history.state).state, a=1, b=2, c=3)
    history.assert_holds(job.restore(out, history.state, only=["c"]).state, a=1, b=2, c=3)
    history.assert_holds(history.job().restore(out, history.state).state, a=1, b=2, c=3)
    assert np.array_equal(plain_orbax.read_tree(out / "2/state")["a"]["a"], history.values(1))
    with job.open_manager(out, history.state, keep=1) as manager:
        state = manager.restore_or_init().state
        for step in (3, 4):
            manager.save(state | {"c": history.values(step)}, step=step)
    assert damage.names(out) == ["2", "4"]
    history.assert_holds(job.restore(out, history.state).state, a=1, b=2, c=4)


def test_a_save_after_a_copy_knows_that_the_copy_holds_its_values(tuned, tmp_path):
    out, job = tmp_path / "out", history.job("a", "b")
    schemagen.copy(tuned, out, base=tmp_path / "base")
    job.save(out, history.state(a=1, b=2, c=5), step=3)
    history.assert_holds(job.restore(out, history.state).state, a=1, b=2, c=5)


def test_a_missing_or_a_wrong_base_is_refused(tuned, tmp_path):
    with pytest.raises(schemagen.UsageError, match=r"Its base was .*base"):
        schemagen.copy(tuned, tmp_path / "out")
    history.job().save(tmp_path / "other", history.state(a=9), step=1)
    with pytest.raises(schemagen.MismatchError, match="other Frozen weights") as caught:
        schemagen.copy(tuned, tmp_path / "out", base=tmp_path / "other")
    assert caught.value.problems == ("a",)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("commit_file", [False, True])
def test_a_damaged_source_leaves_no_output(module, tmp_path, commit_file):
    damage.save_steps(module, tmp_path / "a", 1)
    damage.flip_largest_chunk(tmp_path / "a/1")
    with pytest.raises(schemagen.DamageError):
        schemagen.copy(tmp_path / "a", tmp_path / "b", commit_file=commit_file)
    assert not list((tmp_path / "b").rglob("*"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--commit-file"]])
def test_a_kill_leaves_no_step_and_the_next_copy_clears_up(tmp_path, options):
    job, out = generate('params: Params = Params(under="w")'), tmp_path / "b"
    array = np.random.default_rng(0).standard_normal(1 << 22, np.float32)
    job.save(tmp_path / "a", {"w": [array] * 20}, step=1)
    arguments = ["copy", tmp_path / "a", out, *options]
    with subprocess.Popen([sys.executable, "-m", "schemagen", *arguments]) as process:
        while process.poll() is None and not any(out.glob("*/state")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -9
    assert schemagen.steps(out) == []
    assert run(*arguments).code == 0
    assert (damage.names(out), run("verify", out).code) == (["1"], 0)


def test_no_step_is_overwritten(module, tmp_path):
    damage.save_steps(module, tmp_path / "a", 1, 2)
    schemagen.copy(tmp_path / "a", tmp_path / "b", step=2)
    for source, out in [("a", "b"), ("a/1", "b"), ("a", "a")]:
        with pytest.raises(schemagen.StepError):
            schemagen.copy(tmp_path / source, tmp_path / out)
    assert damage.names(tmp_path / "b") == ["2"]


def test_a_leaf_of_several_chunks_and_batches(tmp_path):
    job = generate('params: Params = Params(under="w")')
    big = np.random.default_rng(0).integers(0, 2**31, (5, 3_500_001), np.int32)
    job.save(tmp_path / "a", {"w": big}, step=1)
    schemagen.copy(tmp_path / "a", tmp_path / "b")
    assert np.array_equal(job.restore(tmp_path / "b", {"w": np.zeros_like(big)}).state["w"], big)


@pytest.mark.parametrize("name", FOLDERS)
def test_another_writers_checkpoint_becomes_a_step_with_checksums(name, tmp_path):
    fixture = json.loads((ROOT / name / "fixture.json").read_text())
    source = ROOT / name / fixture["tree"].split("/")[0]
    with warnings.catch_warnings(action="ignore", category=schemagen.SchemagenWarning):
        schemagen.copy(source, tmp_path)
    result = run("verify", tmp_path)
    assert (result.code, "checksum" in result.text) == (0, True), result.text
    assert bits(tree_leaves(schemagen.load(tmp_path))) == bits(tree_leaves(schemagen.load(source)))
    assert run("show", tmp_path).code == 0


@pytest.mark.parametrize("field", ["key_type", "skip_deserialize"])
def test_metadata_that_lacks_a_field_is_damage(field, tmp_path):
    plain_orbax.save(tmp_path / "theirs", 1, state={"layers": [np.arange(3)]})
    file = tmp_path / "theirs/1/state/_METADATA"
    file.write_text(file.read_text().replace(field, "other"))
    with pytest.raises(schemagen.DamageError, match="is damaged"):
        schemagen.copy(tmp_path / "theirs", tmp_path / "ours")


def test_such_a_copy_restores_and_its_damage_is_caught(tmp_path):
    module, state = standard(), damage.numbered(1)
    plain_orbax.save(tmp_path / "a", 5, state=module.to_checkpoint(state))
    schemagen.copy(tmp_path / "a", tmp_path / "b")
    restored = module.restore(tmp_path / "b", damage.numbered(2))
    assert (restored.number, bits(leaves(restored.state))) == (5, bits(leaves(state)))
    damage.flip_largest_chunk(tmp_path / "b/5")
    with pytest.raises(schemagen.DamageError):
        module.restore(tmp_path / "b", damage.numbered(2))


@pytest.mark.parametrize("out", ["a/1/inner", "a/5", "other"])
def test_an_output_that_would_harm_a_run_is_refused(tmp_path, out):
    for step in (1, 2):
        history.job().save(tmp_path / "a", history.state(a=step), step=step)
    schemagen.copy(tmp_path / "a/1", tmp_path / "other")
    before = files(tmp_path)
    with pytest.raises(schemagen.UsageError, match="Write to a"):
        schemagen.copy(tmp_path / "a", tmp_path / out, only="a")
    assert files(tmp_path) == before


def test_numbered_runs_may_lie_side_by_side_and_be_compressed(tmp_path):
    history.job().save(tmp_path / "1", history.state() | {"a": np.ones(1 << 20, "f")}, step=1)
    schemagen.copy(tmp_path / "1", tmp_path / "2", compress=True)
    assert (
        run("diff", tmp_path / "1", tmp_path / "2").code == run("verify", tmp_path / "2").code == 0
    )
    assert sum(path.stat().st_size for path in (tmp_path / "2").rglob("*")) < 1 << 20


def test_a_copy_with_an_empty_frozen_leaf_serves_as_a_base(tmp_path):
    def state(seed):
        return history.state() | {"a": [history.values(seed), np.zeros(0, "f")]}

    history.job().save(tmp_path / "base", state(1), step=1)
    history.save_borrowing(history.job("a"), tmp_path / "run", state(1), tmp_path / "base", step=2)
    schemagen.copy(tmp_path / "run", tmp_path / "out", base=tmp_path / "base")
    restored = history.job("a").restore(tmp_path / "run", state(2), base=tmp_path / "out")
    assert np.array_equal(restored.state["a"][0], history.values(1))


def test_frozen_values_are_found_among_published_tensors(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"fc": (6, 4), "other": (6, 4), "conv": (3, 2, 5, 5), "bias": (6,)}
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "base.safetensors")
    frozen = [
        tensors["fc"].T.reshape(4, 2, 3),
        tensors["other"].astype(np.float16),
        tensors["conv"].transpose(2, 3, 1, 0),
        tensors["bias"],
    ]
    job = history.job("a")
    history.job().save(tmp_path / "loaded", saved := history.state() | {"a": frozen}, step=0)
    history.save_borrowing(job, tmp_path / "run", saved, tmp_path / "loaded", step=1)
    schemagen.copy(tmp_path / "run", tmp_path / "out", base=tmp_path / "base.safetensors")
    target = history.state() | {"a": [np.zeros_like(array) for array in frozen]}
    restored = job.restore(tmp_path / "out", target).state["a"]
    assert_same_arrays(tree_leaves(restored), tree_leaves(frozen))

    save_file(tensors | {"bias": np.ones(6, "f")}, tmp_path / "wrong.safetensors")
    with pytest.raises(schemagen.MismatchError, match="No tensor") as caught:
        schemagen.copy(tmp_path / "run", tmp_path / "no", base=tmp_path / "wrong.safetensors")
    assert caught.value.problems == ("a/3",)


def test_strings_among_another_writers_arrays_are_not_dropped(tmp_path):
    source, tree = tmp_path / "tree", {"a": history.values(1), "name": "small"}
    ocp.PyTreeCheckpointer().save(source, tree)
    with pytest.raises(schemagen.UsageError, match="no arrays") as refusal:
        schemagen.copy(source, tmp_path / "out")
    assert refusal.value.problems == ("name",) and not (tmp_path / "out").exists()

    schemagen.copy(source, tmp_path / "out", only=["a"])
    assert np.array_equal(schemagen.load(tmp_path / "out")["a"], tree["a"])
    job, target = generate("all: Params = Params()"), {"a": history.values(2)}
    restored = job.restore(source, target, edits=[schemagen.Drop("name")])
    assert np.array_equal(restored.state["a"], tree["a"])
