"""Runs that older Flax and Orbax wrote are read, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from flax import serialization

import schemagen
from tests.support.project import REPOSITORY, generate, load_module
from tests.support.states import files

OLDER = REPOSITORY / "tests/fixtures/checkpoints/older"
models = load_module(OLDER / "models.py")
OWN = 'params: Params = Params(under="params")\nopt_state: OptState = OptState(under="opt_state")\nstep: Step = Step(under="step")'
RUNS = [
    "flax_msgpack",
    "flax_orbax_prefixed",
    "orbax_aggregated",
    "orbax_standard_04",
    "orbax_step_prefix",
]


def assert_expected(state, name):
    actual, expected = models.leaves(state), dict(np.load(OLDER / name / "expected.npz"))
    assert actual.keys() == expected.keys()
    assert all(
        np.array_equal(actual[x], expected[x]) and actual[x].dtype == expected[x].dtype
        for x in expected
    )


@pytest.mark.parametrize("commit_file", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_it_resumes_and_goes_on_beside_the_old_steps(module, tmp_path, name, commit_file):
    run = shutil.copytree(OLDER / name / "run", tmp_path / "run")
    before, job = files(run), generate(OWN) if commit_file else module
    with job.open_manager(run, lambda: models.build(5), keep=1, commit_file=commit_file) as manager:
        restored = manager.restore_or_init()
        assert restored.step == 3
        assert_expected(restored.state, name)
        with pytest.raises(schemagen.StepError, match="below the latest"):
            manager.save(restored.state, step=1)
        manager.save(models.train_step(restored.state, 3)[0])
        assert [manager.restore(step=step).step for step in (None, 3, 2)] == [4, 3, 2]
    assert before.items() < files(run).items()


@pytest.mark.parametrize("prefix", ["step-", "checkpoint-", "ckpt", "a.b_00"])
def test_other_prefixes(module, tmp_path, prefix):
    shutil.copytree(OLDER / "orbax_standard_04/run/3", tmp_path / f"{prefix}3")
    for directory in (tmp_path, tmp_path / f"{prefix}3"):
        assert_expected(module.restore(directory, models.build).state, "orbax_standard_04")


@pytest.mark.parametrize("path", ["run", "run/model.msgpack"])
def test_one_file_of_weights(path):
    restored = generate(OWN).restore(
        OLDER / "flax_to_bytes" / path, lambda: models.build_variables(5)
    )
    assert_expected(restored.state, "flax_to_bytes")


def test_equinox_is_refused_by_name(module, tmp_path):
    run = shutil.copytree(OLDER / "equinox_leaves/run", tmp_path / "run")
    with module.open_manager(run, models.build) as manager:
        for restore in (
            manager.restore_or_init,
            manager.restore,
            lambda: module.restore(run / "state.eqx", models.build),
        ):
            with pytest.raises(schemagen.UsageError, match=r"state.eqx looks like .* Equinox"):
                restore()


def test_a_truncated_file_falls_back_to_the_step_before(module, tmp_path):
    run = shutil.copytree(OLDER / "flax_msgpack/run", tmp_path / "run")
    (run / "checkpoint_3").write_bytes((run / "checkpoint_3").read_bytes()[:500])
    with (
        module.open_manager(run, models.build) as manager,
        pytest.warns(schemagen.SchemagenWarning, match="checkpoint_3.damaged"),
    ):
        assert manager.restore_or_init().step == 2


@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_bare_tree_with_every_leaf_aggregated(tmp_path, has_metadata):
    (tmp_path / "checkpoint").write_bytes(serialization.to_bytes({"a": np.arange(8)}))
    row = {
        "key_metadata": [{"key": "a", "key_type": 2}],
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": True},
    }
    if has_metadata:
        (tmp_path / "_METADATA").write_text(json.dumps({"tree_metadata": {"('a',)": row}}))
    assert generate("all: Params = Params()").restore(tmp_path, {"a": np.zeros(8, int)}).state[
        "a"
    ].tolist() == list(range(8))
