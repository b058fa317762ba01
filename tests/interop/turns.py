"""What the scripts share in which a real trainer and schemagen take turns on one run."""

import contextlib
import json
import stat
import tempfile
import warnings
from pathlib import Path

import schemagen
from tests.support.project import Project


@contextlib.contextmanager
def new_project():
    """An empty project as the working directory, with schemagen's warnings as errors."""
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root), warnings.catch_warnings():
        warnings.simplefilter("error", schemagen.SchemagenWarning)
        yield Project(Path(root))


def adopt(project, factory, folder):
    """Returns the module of the schema that `init --from` writes, which nobody edits."""
    print(project.ok("init", factory, "--name", "job", "--from", folder).out, end="")
    project.ok("build")
    project.ok("lock")
    findings = project.findings("lint")
    assert findings == [], findings
    return project.load()


def assert_roles(project, expected):
    """Each leaf has the role of the longest path in `expected` that it lies at or under."""
    lock = json.loads((project.root / "schemas/job.lock").read_text())
    used = set()
    for leaf in lock["leaves"]:
        path, role = leaf["path"], lock["collections"][leaf["collection"]]
        prefix = max((x for x in expected if f"{path}/".startswith(f"{x}/")), key=len)
        assert role == expected[prefix], f"{path} is {role}, not {expected[prefix]}"
        used.add(prefix)
    assert used == expected.keys(), f"no leaf lies under {expected.keys() - used}"


def assert_same_form(project, theirs, ours):
    """The trainer's checkpoint and schemagen's have the same mode, items and leaves."""
    assert [_is_ours(folder) for folder in (theirs, ours)] == [False, True]
    modes = [stat.filemode(folder.stat().st_mode) for folder in (theirs, ours)]
    assert modes[0] == modes[1], modes
    items = [{x.name for x in folder.iterdir() if x.is_dir()} for folder in (theirs, ours)]
    assert items[0] == items[1], items
    rows = json.loads(project.run("diff", theirs, ours, "--format", "json").out)["differences"]
    assert {row["change"] for row in rows} == {"values"}, rows  # So none is "only in" one.


def _is_ours(checkpoint):
    metadata = json.loads((checkpoint / "_CHECKPOINT_METADATA").read_text())
    return "schemagen" in metadata["custom_metadata"]
