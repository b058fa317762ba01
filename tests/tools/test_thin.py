"""Thinning: an old checkpoint loses its OptState, and nothing else changes."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import schemagen
from schemagen import Best
from schemagen.checkpoint import thinning
from schemagen.storage.claims import Claim, release
from schemagen.storage.files import locate
from tests.support import damage, plain_orbax
from tests.support.project import FIELDS, REPOSITORY, generate, run, standard
from tests.support.states import assert_same, files, make_state, train_step, tree_leaves

ADAM = optax.adam(0.01)


def fresh(seed=99):
    return make_state(seed, 64, ADAM)


def train(module, folder, last=6, **options):
    """Returns the state of each step. Step 3 has the best loss."""
    state, states = fresh(0), {}
    with module.open_manager(folder, state, **options) as manager:
        for step in range(1, last + 1):
            train_step(state, step)
            manager.save(state, metrics={"loss": abs(step - 3)})
            states[step] = nnx.clone(state)
    return states


def thinned(folder):
    steps = json.loads(run("show", folder, "--format=json").out)["steps"]
    return [row["step"] for row in steps if row["thinned"]]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def assert_same_weights(restored, saved):
    assert_same(nnx.state(restored["model"], nnx.Param), nnx.state(saved["model"], nnx.Param))


@pytest.fixture(params=["by the manager", "by prune", "by a later manager"])
def run_of(request, tmp_path):
    def make(module):
        folder, policy = tmp_path / "run", {"keep": 2, "keep_every": 2, "keep_best": Best("loss")}
        states = train(module, folder, thin=request.param == "by the manager", **policy)
        if request.param == "by prune":
            assert "Thinned 3 checkpoints" in run("prune", folder, "--thin").out
        with module.open_manager(folder, fresh, thin=True, **policy) as manager:
            state = manager.restore_or_init().state
            if request.param == "by a later manager":
                manager.save(state, step=7, metrics={"loss": 9})
        return folder, states

    return make


def test_only_the_opt_state_of_milestones_and_bests_goes(run_of, any_layout):
    folder, states = run_of(any_layout)
    assert thinned(folder) == [2, 3, 4]
    assert size(folder / "6") - size(folder / "2") > 65_000  # The moments have 70,144 bytes.
    assert run("verify", folder).code == 0
    assert_same(any_layout.restore(folder, fresh, step=6).state, states[6])
    for step in (2, 3, 4):
        restored = any_layout.restore(folder, fresh, step=step, only=["params", "step"])
        assert_same_weights(restored.state, states[step])
        assert restored.step == step


def test_plain_orbax_reads_all_that_is_left(tmp_path, any_layout):
    train(any_layout, tmp_path, last=2)
    items = [path.parent for path in (tmp_path / "1").glob("*/_METADATA")]
    before = tree_leaves([plain_orbax.read_tree(item) for item in items])
    schemagen.prune(tmp_path, keep_every=1, thin=True)
    after = tree_leaves([plain_orbax.read_tree(item) for item in items])
    assert after.keys() == {path for path in before if "opt_state" not in path}
    assert_same(after, {path: before[path] for path in after})


@pytest.mark.parametrize("layout", ["native", "items"])
def test_plain_orbax_reads_a_list_with_a_gap_and_an_emptied_item(tmp_path, layout):
    fields = 'w: Params = Params(under="x/1")\no: OptState = OptState(under=["x/0", "y"])'
    job = generate(fields, "items={'x': 'x', 'y': 'y'}" if layout == "items" else "")
    state = {"x": [np.ones(999), np.arange(999.0)], "y": {"mu": np.ones(999)}}
    for step in (1, 2):
        job.save(tmp_path, state, step=step)
    schemagen.prune(tmp_path, keep_every=1, thin=True)
    trees = [plain_orbax.read_tree(path.parent) for path in (tmp_path / "1").glob("*/_METADATA")]
    (left,) = jax.tree.leaves(trees)
    assert np.array_equal(left, state["x"][1])


def test_no_run_goes_on_from_a_thinned_checkpoint(tmp_path, module):
    folder = tmp_path / "run"
    train(module, folder, keep_every=2, thin=True)
    before = files(folder)
    refused = pytest.raises(schemagen.MismatchError, match="run/2 is thinned")
    with refused:
        module.restore(folder, fresh, step=2)
    with refused, module.open_manager(folder, fresh) as manager:
        manager.rollback(2)
    with refused, module.open_manager(tmp_path / "fork", fresh) as manager:
        manager.restore_or_init(fork_from=folder / "2")
    assert "run/2 is thinned" in run("rollback", folder, 2).err
    assert files(folder) == before

    shutil.rmtree(folder / "4")
    damage.flip_largest_chunk(folder / "6")
    with refused as caught, module.open_manager(folder, fresh) as manager:
        manager.restore_or_init()
    assert "run/6 is damaged" in caught.value.__notes__[0]


def test_its_weights_serve_as_before(project):
    project.schema()
    project.ok("build")
    module = project.load()
    states = train(module, "run", keep_every=2, thin=True)
    with module.open_manager("warm", fresh) as manager:
        assert_same_weights(manager.restore_or_init(init_from="run/2").state, states[2])
    schemagen.copy("run/2", "copy")
    assert_same_weights(module.restore("copy", fresh, only=["params"]).state, states[2])
    assert thinned("copy") == [2]
    project.ok("export", "run/2", "out", "--schema=job")
    kernels = {step: np.asarray(x["model"].stem.kernel[...]) for step, x in states.items()}
    assert np.array_equal(load_file("out/model.safetensors")["model.stem.kernel"], kernels[2])
    schemagen.average("run", "mean", steps=[4, 6])
    mean = schemagen.load("mean")["model/stem/kernel"]
    assert np.allclose(mean, (kernels[4] + kernels[6]) / 2)


def test_a_migration_of_the_optimizer_does_not_hinder_reading_its_weights(tmp_path):
    fields = 'w: Params = Params(under="w")\no: OptState = OptState(under="o")'
    for step in (1, 2):
        generate(fields).save(tmp_path, {"w": np.ones(3), "o": {"m": np.ones(2)}}, step=step)
    schemagen.prune(tmp_path, keep_every=1, thin=True)
    later = generate(fields, "version=2, migrations={2: [Rename('o/m', 'o/mu')]}")
    target = {"w": np.zeros(3), "o": {"mu": np.zeros(2)}}
    assert later.restore(tmp_path, target, step=1, only=["w"]).state["w"].all()


@pytest.mark.filterwarnings("ignore:.*saved with NaN")
def test_the_last_sound_checkpoint_a_holder_and_another_writers_stay_whole(tmp_path):
    fields = FIELDS + 'base: Frozen = Frozen("nnx.Param", under="model/stem")'
    module, state = generate(fields), fresh(0)
    plain_orbax.save(tmp_path, 1, state=standard().to_checkpoint(state))
    for step in (2, 3, 4, 5):
        if step == 5:
            state["model"].norm.scale[...] = np.nan * state["model"].norm.scale[...]
        module.save(tmp_path, state, step=step)
    before = {step: files(tmp_path / step) for step in "1245"}
    assert list(schemagen.prune(tmp_path, keep_every=1, thin=True).thinned) == ["3"]
    assert {step: files(tmp_path / step) for step in "1245"} == before


def test_a_thinned_best_checkpoint_is_deleted_once_it_is_beaten(tmp_path, module):
    train(module, tmp_path, keep_best=Best("loss"), thin=True)
    with module.open_manager(tmp_path, fresh, keep_best=Best("loss"), thin=True) as manager:
        manager.save(manager.restore_or_init().state, step=7, metrics={"loss": -1})
    assert damage.names(tmp_path) == ["7"]


def test_a_dry_run_foresees_it_and_changes_nothing(tmp_path, module):
    train(module, tmp_path, last=3)
    before = files(tmp_path)
    foreseen = schemagen.prune(tmp_path, keep_every=2, thin=True, dry_run=True)
    assert files(tmp_path) == before
    assert schemagen.prune(tmp_path, keep_every=2, thin=True) == foreseen
    assert (list(foreseen.deleted), list(foreseen.thinned)) == (["1"], ["2"])


def test_a_rollback_that_begins_meanwhile_finds_it_whole(tmp_path, module):
    train(module, tmp_path, last=2)
    before = files(tmp_path)
    assert not thinning.thin(locate(tmp_path / "1"), iter([False, True]).__next__, np.inf)
    assert files(tmp_path) == before


def test_a_deletion_meanwhile_leaves_nothing(tmp_path, module):
    train(module, tmp_path, last=2)
    assert not thinning.thin(locate(tmp_path / "1"), lambda: shutil.rmtree(tmp_path / "1"), np.inf)
    assert damage.names(tmp_path) == ["2"]


def test_a_live_thinner_is_left_alone_and_a_dead_ones_work_is_finished(tmp_path, module):
    states = train(module, tmp_path, last=2)
    step, whole = locate(tmp_path / "1"), size(tmp_path / "1")
    assert thinning.thin(step, lambda: False, deadline=0)
    rival = Claim()
    rival.hold(step)
    (tmp_path / "1/_SCHEMAGEN_THINNING.1").write_bytes(rival.encode())
    assert schemagen.prune(tmp_path, keep_every=1, thin=True).thinned == {}
    release(rival.token)
    assert list(schemagen.prune(tmp_path, keep_every=1, thin=True).thinned) == ["1"]
    assert size(tmp_path / "1") < whole / 2 and not list(tmp_path.glob("1/*THINNING*"))
    assert_same_weights(module.restore(tmp_path, fresh, step=1, only=["params"]).state, states[1])


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0", "0.4.0"])
def test_a_checkpoint_of_an_older_release(tmp_path, release):
    stored = REPOSITORY / "tests/release/stored" / release / "checkpoints"
    for number, step in enumerate(sorted(stored.glob("*/[0-9]*"))):
        copy = shutil.copytree(step, tmp_path / str(number) / step.name)
        before = schemagen.load(copy)
        assert thinning.thin(locate(copy), lambda: False, np.inf)
        after = schemagen.load(copy)
        assert after.keys() == {path for path in before if "opt_state" not in path}
        assert_same(after, {path: before[path] for path in after})
