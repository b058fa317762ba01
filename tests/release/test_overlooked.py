"""What release 0.1 wrote for states that it did not route keeps working."""

import shutil

import pytest

import schemagen
from tests.release.overlooked import graph, linen
from tests.support.project import REPOSITORY, rebuild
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
    job = rebuild(ROOT / "schemas", "linen")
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
    assert project.rules("lock", "--check") == {"stale-lock"}
    project.ok("lock")
    assert project.findings("lint") == project.findings("lock", "--check") == []
    project.ok("breaking", "--against", "HEAD")


def test_leaves_that_it_dropped_or_routed_as_one(tmp_path):
    with pytest.raises(schemagen.RoutingError, match=r'rng: Aux = Aux\(under="rng"\)'):
        rebuild(ROOT / "schemas", "graph").restore(ROOT / "graph", graph)
