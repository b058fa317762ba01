"""What a release wrote keeps loading."""

import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from flax import nnx

import schemagen
from tests.release.state import CONFIG, EXTRAS, LAYOUTS, make
from tests.support.history import lineage_of
from tests.support.project import load_module, rebuild, run
from tests.support.states import assert_same

STORED = Path(__file__).with_name("stored")
RELEASES = pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda p: p.name)
COPIES = ("whole", "plain")
OLDER_ABIS = ("0.1.0", "0.2.0")


def module_of(release, layout):
    file = release / "generated" / f"{layout}.py"
    if release.name not in OLDER_ABIS:
        return load_module(file)
    with pytest.raises(schemagen.VersionError, match="Run `schemagen build`"):
        load_module(file)
    return rebuild(release / "schemas", layout)


@RELEASES
def test_its_run_resumes_and_gains_ids(release, tmp_path):
    module = module_of(release, "native")
    folder = shutil.copytree(release / "checkpoints/native", tmp_path / "run")
    for step in (4, 5):
        with module.open_manager(folder, make, config=CONFIG) as manager:
            assert_same(manager.restore_or_init().state, make(step - 1))
            manager.save(make(step), extras=EXTRAS)
    first, second = (lineage_of(folder / step) for step in "45")
    assert first["run"] == second["run"] != ""
    assert second["parent"] == first["step"] != ""
    for step in (3, 4, 5):
        assert_same(module.restore(folder, make, step=step).state, make(step))


@RELEASES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_its_module_restores_its_checkpoint_and_saves_again(release, layout, tmp_path):
    module = module_of(release, layout)
    restored = module.restore(release / "checkpoints" / layout, make)
    assert (restored.step, restored.extras, restored.report) == (3, EXTRAS, schemagen.Report())
    assert_same(restored.state, make(3))
    assert run("verify", release / "checkpoints" / layout).code == 0
    with module.open_manager(tmp_path, make) as manager:
        manager.save(make(4))
        assert_same(manager.restore().state, make(4))


@RELEASES
def test_its_schemas_and_locks_still_serve(release, project):
    shutil.copytree(release / "schemas", project.root / "schemas")
    project.commit()
    project.ok("build")
    assert project.findings("lint") == project.findings("lock", "--check") == []
    assert project.findings("breaking", "--against", "HEAD") == []
    project.ok("verify", release / "checkpoints/native", "--schema", "native")
    assert_same(project.load("native").restore(release / "checkpoints/linen", make).state, make(3))


def test_copies_restore_with_their_config():
    releases = [copies.parent for copies in STORED.glob("*/copies")]
    assert releases
    for release in releases:
        module = load_module(release / "generated/native.py")
        assert [run("verify", release / "copies" / name).code for name in COPIES] == [0, 0]
        without_base = make() | {"teacher": nnx.Param(jnp.zeros(4))}
        restored = module.restore(release / "copies/whole", without_base)
        assert restored.config == CONFIG
        assert_same(restored.state, make(3))
        plain = module.restore(release / "copies/plain", make, base=release / "copies/whole")
        assert_same(plain.state, make(3))


def test_a_managed_run_goes_on_after_its_rollback(tmp_path):
    runs = sorted(STORED.glob("*/managed"))
    assert runs
    for stored in runs:
        module = module_of(stored.parent, "native")
        folder = shutil.copytree(stored, tmp_path / stored.parent.name)
        with module.open_manager(folder, make, config=CONFIG) as manager:
            assert_same(manager.restore_or_init().state, make(3))
            manager.save(make(4))
        assert [info.metrics for info in schemagen.steps(folder)] == [{"loss": 0.25}, {}]
        assert lineage_of(folder / "4")["branch"] != lineage_of(folder / "3")["branch"]


def test_a_thinned_run_keeps_its_weights_and_statistics_and_goes_on(tmp_path):
    runs = sorted(STORED.glob("*/thinned"))
    assert runs
    for stored in runs:
        module = module_of(stored.parent, "declared")
        folder = shutil.copytree(stored, tmp_path / stored.parent.name)
        weights = module.restore(folder, make, step=2, only=["params", "nnx_aux"]).state
        assert_same(weights["model"], make(2)["model"])
        with module.open_manager(folder, make, config=CONFIG) as manager:
            with pytest.raises(schemagen.MismatchError, match="is thinned"):
                manager.rollback(2)
            restored = manager.restore_or_init()
            assert restored.extras == EXTRAS
            assert_same(restored.state, make(3))
            manager.save(make(4))
        by_step = schemagen.statistics(folder, under="model/mean")
        assert {step: x["model/mean"].max_abs for step, x in by_step.items()} == {
            1: 3,
            2: 4,
            3: 5,
            4: 6,
        }
