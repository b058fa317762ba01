"""What release 0.1 wrote for states that it did not route keeps working."""

import shutil

import pytest

import schemagen
from tests.release.overlooked import graph, linen
from tests.support.project import REPOSITORY, load_module
from tests.support.states import assert_same_arrays, tree_leaves

ROOT = REPOSITORY / "tests/fixtures/overlooked"


@pytest.mark.parametrize(
    ("last", "edits"),
    [
        ("head", []),
        ("top", [schemagen.Rename("params/params/head", "params/params/top")]),
        ("top", [schemagen.Rename("params/head", "params/top")]),  # As that release spelled it.
    ],
)
def test_a_train_state_that_was_stored_whole(last, edits):
    job = load_module(ROOT / "generated/linen.py")
    with pytest.warns(schemagen.SchemagenWarning, match="(?s)does not load.*scratch"):
        state = job.restore(ROOT / "linen", lambda: linen(9, last), edits=edits).state
    assert_same_arrays(
        tree_leaves(state), tree_leaves(linen(1, last).replace(scratch=linen().scratch))
    )


def test_its_lock_still_serves(project):
    shutil.copytree(
        ROOT / "schemas", project.root / "schemas", ignore=shutil.ignore_patterns("graph.*")
    )
    project.commit()
    project.ok("build")
    assert project.findings("lint") == []
    assert (
        project.rules("lock", "--check") == {"older-lock"}
        and project.run("lock", "--check").code == 0
    )
    project.ok("lock")
    assert project.findings("lint") == project.findings("lock", "--check") == []
    project.ok("breaking", "--against", "HEAD")


def test_leaves_that_it_dropped_or_routed_as_one(tmp_path):
    job = load_module(ROOT / "generated/graph.py")
    with pytest.warns(
        schemagen.SchemagenWarning, match="(?s)lacks 1 leaf.*scale/value.*model/stats/last"
    ):
        state = job.restore(ROOT / "graph", graph).state
    assert (state["model"].stats["mean"][0], state["scale"].value) == (1, 9)
    with pytest.warns(schemagen.SchemagenWarning, match=r'rng: Aux = Aux\(under="rng"\)'):
        job.save(tmp_path, graph(2), step=2)
    assert job.restore(tmp_path, graph).state["scale"].value == 2
