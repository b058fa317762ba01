"""The docs are true."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from schemagen.schema.checks.findings import RULES
from tests.support.project import REPOSITORY

PAGES = [
    REPOSITORY / "README.md",
    REPOSITORY / "CHANGELOG.md",
    *sorted((REPOSITORY / "docs").glob("*.md")),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    # test_install.py follows the tutorial.
    [p for p in PAGES if p.stem != "tutorial" and re.search("```(python|console)", p.read_text())],
    ids=lambda p: p.name,
)
def test_the_code_blocks_run(page, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": str(REPOSITORY)}
    command = [sys.executable, "-m", "tests.release.run_page", page]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("job_code", "script_code", "requests"), [(0, 0, ""), (1, 1, ""), (75, 0, "requeue 42\n")]
)
def test_the_batch_script_requeues_only_an_unfinished_job(
    job_code, script_code, requests, tmp_path
):
    page = (REPOSITORY / "docs/jobs.md").read_text()
    [script] = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    for name, body in {"srun": f"exit {job_code}", "scontrol": 'echo "$@"'}.items():
        stand_in = tmp_path / name
        stand_in.write_text(f"#!/bin/sh\n{body}\n")
        stand_in.chmod(0o755)
    env = {"PATH": str(tmp_path), "SLURM_JOB_ID": "42"}  # No real Slurm is within reach.
    result = subprocess.run(["/bin/bash", "-c", script], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (script_code, requests)


def test_links_lead_somewhere():
    links = [
        (page, *link.partition("#")[::2])
        for page in PAGES
        for link in re.findall(r"\]\(([^)]+)\)", page.read_text())
    ]
    assert links
    for page, name, anchor in links:
        linked = page.parent / name if name else page
        assert linked.exists(), (page, name)
        text = linked.read_text() if anchor else ""
        headings = {
            title.lower().replace(" ", "-") for title in re.findall("^#+ (.*)", text, re.MULTILINE)
        }
        assert not anchor or anchor in headings, (page, name, anchor)


def test_the_table_of_rules_is_current():
    rows = [
        f"| `{name}` | {rule.verb} | {rule.severity} | {rule.purpose} |"
        for name, rule in RULES.items()
    ]
    assert (REPOSITORY / "docs/ci.md").read_text().endswith("|---|\n" + "\n".join(rows) + "\n")


def test_no_install_line_names_a_package_on_the_index():
    """The name `schemagen` is another project's there."""
    files = [
        REPOSITORY / "README.md",
        *REPOSITORY.glob("docs/*.md"),
        *REPOSITORY.glob("schemagen/**/*.py"),
    ]
    lines = [line for file in files for line in re.findall(r"pip install (.*)", file.read_text())]
    assert len(lines) > 3
    assert [line for line in lines if not line.lstrip('"').startswith((".", "-r ", "git+"))] == []
