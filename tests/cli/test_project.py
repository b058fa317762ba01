"""`--project`, and the pre-commit hooks that need it."""

import re

from tests.support.project import REPOSITORY
from tests.support.states import trained


def test_every_verb_and_hook_works_on_a_project_in_a_subfolder(project):
    project.write("pyproject.toml", "")
    project.write("ml/model.py", "from tests.support.states import make_state")
    at = ("--project", "ml")
    project.ok("init", "model:make_state", "--name", "job", *at)
    project.ok(*at, "build")
    project.ok("lock", *at)
    project.commit()
    entries = re.findall(
        "entry: schemagen (.*)", (REPOSITORY / ".pre-commit-hooks.yaml").read_text()
    )
    assert len(entries) == 4
    for entry in entries:
        project.ok(*entry.split(), *at)
    type(project)(project.root / "ml").load().save("run", trained())
    for words in (
        ["show", "job"],
        ["verify", "run", "--schema", "job"],
        ["diff", "run", "run"],
        ["rollback", "run", 3],
    ):
        project.ok(*words, *at)
    assert (project.run("lint").code, project.run("lint", "--project", "typo").code) == (3, 2)
