"""A manifest that matches its digest and describes the impossible, through every reader."""

import json

import pytest

import schemagen
from schemagen.checkpoint import manifest as documents
from tests.support.damage import numbered, save_steps
from tests.support.project import run


def rewrite_manifest(step, leaf, metrics):
    file = step / "_CHECKPOINT_METADATA"
    metadata = json.loads(file.read_text())
    (manifest,) = metadata["custom_metadata"].values()
    del manifest["digest"]
    manifest["leaves"][0] |= leaf
    manifest["notes"]["metrics"] = metrics
    manifest["digest"] = documents.digest(manifest)
    file.write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("leaf", "metrics", "says"),
    [
        ({"dtype": "zzz"}, {}, "unknown dtype 'zzz'"),
        ({"shape": [2**40, 2**20]}, {}, "over the limit"),
        ({"shape": [0, 2**62]}, {}, "over the limit"),
        ({}, {"loss": 10**400}, "larger than any float"),
        ({}, {"loss": -(10**400)}, "larger than any float"),
    ],
    ids=["dtype", "shape", "empty shape", "metric", "negative metric"],
)
def test_every_reader_refuses_it(module, tmp_path, leaf, metrics, says):
    root = tmp_path / "run"
    save_steps(module, root, 1, 2)
    rewrite_manifest(root / "2", leaf, metrics)
    with pytest.raises(schemagen.DamageError, match=says):
        module.restore(root, numbered(0))
    with pytest.raises(schemagen.DamageError, match=says):
        schemagen.load(root)
    for command in (["show", root / "2"], ["verify", root], ["diff", root / "1", root / "2"]):
        result = run(*map(str, command))
        assert result.code != 0 and says in " ".join((result.out + result.err).split()), command
    assert "Traceback" not in run("show", str(root)).err
    assert [(info.step, info.metrics) for info in schemagen.steps(root)] == [(1, {}), (2, {})]


def test_no_save_commits_a_metric_that_a_reader_would_refuse(module, tmp_path):
    module.save(tmp_path, numbered(1), step=1, metrics={"flops": 10**300})
    with pytest.raises(schemagen.UsageError, match="flops"):
        module.save(tmp_path, numbered(2), step=2, metrics={"flops": 10**400})
    assert [info.metrics for info in schemagen.steps(tmp_path)] == [{"flops": 10**300}]


@pytest.mark.parametrize("leaf", [{"shape": [2**44]}, {"shape": []}, {"dtype": "int8"}], ids=str)
def test_a_leaf_that_its_array_contradicts_is_damage(module, tmp_path, leaf):
    save_steps(module, tmp_path, 1)
    rewrite_manifest(tmp_path / "1", leaf, {})
    with pytest.raises(schemagen.DamageError, match="model/big"):
        schemagen.load(tmp_path)
    assert "model/big" in run("verify", tmp_path).out
