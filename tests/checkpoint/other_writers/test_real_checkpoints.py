"""Checkpoints that MaxText, Linen and several versions of Flax wrote."""

import json
import warnings

import numpy as np
import pytest
from flax import nnx

import schemagen
from tests.support import plain_orbax
from tests.support.project import REPOSITORY, generate, load_module, run, standard
from tests.support.states import assert_same_arrays, bits, files, leaves, to_numpy, tree_leaves

ROOT = REPOSITORY / "tests/fixtures/checkpoints"
FOLDERS = sorted(file.parent.name for file in ROOT.glob("*/fixture.json"))
models = load_module(ROOT / "models.py")

MODEL_ALONE = """
params: Params = Params("nnx.Param")
nnx_aux: Aux = Aux()
caches: Ephemeral = Ephemeral("nnx.Cache")
"""


def test_all_folders_are_there():
    assert len(FOLDERS) >= 20


def restore(name):
    folder = ROOT / name
    fixture = json.loads((folder / "fixture.json").read_text())
    module, target = (
        standard("maxtext"),
        lambda: models.build(fixture["model"], fixture["optimizer"]),
    )
    if fixture["model"] is None:
        target = models.trainer_state(folder)
    elif fixture["optimizer"] is None:
        module, target = generate(MODEL_ALONE), lambda: models.build(fixture["model"]).model
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", schemagen.SchemagenWarning)
        restored = module.restore(folder / fixture["tree"].split("/")[0], target)
    return fixture, restored, [w for w in caught if w.category is schemagen.SchemagenWarning]


@pytest.mark.parametrize("name", FOLDERS)
def test_restores_to_the_expected_values(name):
    before = files(ROOT / name)
    fixture, restored, caught = restore(name)
    report, actual = restored.report, {p: to_numpy(x) for p, x in leaves(restored.state).items()}
    expected = dict(np.load(ROOT / name / "expected.npz"))
    if "optimizer_root" in name:
        expected = {
            p if p.startswith("model/") else f"optimizer/{p}": x for p, x in expected.items()
        }

    caches = {path for path in expected if path.endswith("last_hidden")}
    lacking, spare = set(fixture["not_stored"]) - caches, caches - set(fixture["not_stored"])
    if name.endswith("flax010"):
        lacking, spare = actual.keys() - expected.keys(), spare | expected.keys() - actual.keys()
        assert all("/rngs/" in path for path in lacking | spare - caches)
    if name == "linen_collections":
        bn = [f"layers/{i}/bn/{stat}" for i in range(2) for stat in ("mean", "var")]
        spare = {f"optimizer/opt_state/0/{moment}/{path}" for moment in ("mu", "nu") for path in bn}
    assert (set(report.initialized), set(report.ignored)) == (lacking, spare)
    assert (report.migrated, report.cast, len(caught)) == ((), (), int(bool(lacking or spare)))
    skipped = lacking | spare | caches
    assert bits(actual, skipped) == bits(expected, skipped)
    assert restored.step == (3 if fixture["optimizer"] else 0)
    assert all(not actual[path].any() for path in caches)
    assert files(ROOT / name) == before

    if fixture["model"] and "next_losses" in fixture and not name.endswith("flax010"):
        losses = [models.train_step(restored.state, step) for step in (3, 4)]
        np.testing.assert_allclose(losses, fixture["next_losses"], rtol=1e-5)
    if (ROOT / name / "eval_output.npy").exists():
        output = restored.state.model(models.batch(9)[0], train=False)
        np.testing.assert_allclose(output, np.load(ROOT / name / "eval_output.npy"), atol=1e-5)


@pytest.mark.parametrize(
    "name", ["maxtext_trainer_scan_adamw", "items_with_aux", "items_with_aux_nested_chain"]
)
def test_the_maxtext_layout_writes_the_same_tree(name, tmp_path):
    fixture, restored, _ = restore(name)
    standard("maxtext").save(tmp_path, restored.state)
    ours, theirs = tmp_path / "3/items", ROOT / name / fixture["tree"]
    assert plain_orbax.structure(ours) == plain_orbax.structure(theirs)
    assert_same_arrays(*(tree_leaves(plain_orbax.read_tree(item)) for item in (ours, theirs)))


def test_a_model_alone_loads_under_the_model_root():
    with pytest.warns(schemagen.SchemagenWarning, match="last_hidden"):
        state = (
            standard().restore(ROOT / "nnx_model_only/state", {"model": models.build().model}).state
        )
    expected = np.load(ROOT / "nnx_model_only/expected.npz")
    assert (
        bits(leaves(nnx.state(state["model"], nnx.Param))).items() <= bits(dict(expected)).items()
    )


def test_show_and_verify_read_another_writers_checkpoint(project):
    directory = ROOT / "items_with_aux/checkpoints"
    assert (
        "opt_state/0/mu/params/head/kernel  float32[6, 3]" in run("show", directory, "--leaves").out
    )
    result = run("verify", directory)
    assert (result.code, "no checksums" in result.out) == (3, True)
