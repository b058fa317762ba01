"""A folder of runs: `show` gives one row for each, and `prune` works on each."""

import json

import pytest

import schemagen
from tests.support import damage, history
from tests.support.project import run


@pytest.fixture
def sweep(tmp_path):
    for name, lr, losses in [("a", 0.1, [3, 1, 2]), ("deeper/b", 0.5, [5, 4])]:
        for step, loss in enumerate(losses, 1):
            options = {"config": {"lr": lr, "seed": 0}, "metrics": {"loss": loss}}
            history.job().save(tmp_path / name, history.state(a=step), step=step, **options)
    (tmp_path / "logs").mkdir()
    return tmp_path


def test_show_has_a_row_for_each_run(sweep):
    rows = json.loads(run("show", sweep, "--format=json").out)["runs"]
    assert [(x["run"], x["step"], x["metrics"], x["config"]) for x in rows] == [
        ("a", 3, {"loss": 1}, {"lr": 0.1}),
        ("deeper/b", 2, {"loss": 4}, {"lr": 0.5}),
    ]
    on_disk = sum(path.stat().st_size for path in (sweep / "a").rglob("*") if path.is_file())
    assert rows[0]["nbytes"] == on_disk


def test_prune_works_on_each_run(sweep):
    pruned = schemagen.prune(sweep, keep_best=schemagen.Best("loss"))
    assert sorted(pruned.deleted) == ["a/1", "deeper/b/1"]
    assert list(pruned.runs["a"].kept) == [2, 3]
    assert (damage.names(sweep / "a"), damage.names(sweep / "deeper/b")) == (["2", "3"], ["2"])


def test_a_damaged_run_is_reported_and_the_others_are_pruned(sweep):
    damage.flip_largest_chunk(sweep / "a/3")
    result = run("prune", sweep, "--keep=1")
    assert result.code == 1 and "a was not pruned" in result.err
    assert (damage.names(sweep / "a"), damage.names(sweep / "deeper/b")) == (list("123"), ["2"])
