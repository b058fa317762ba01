"""Reading what a run says of itself imports none of the heavy libraries."""

import subprocess
import sys

import pytest

from tests.support.damage import save_steps

pytestmark = pytest.mark.slow

HEAVY = {"flax", "jax", "jinja2", "numpy", "orbax", "pydantic", "rich", "tensorstore"}


def heavy_imports(folder, statements):
    """Runs the statements in a new process, in `folder`."""
    script = f"import sys, schemagen, schemagen.cli\n{statements}\nprint(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return HEAVY.intersection(result.stdout.splitlines()[-1].split())


@pytest.fixture(scope="module")
def folder(module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("light")
    save_steps(module, folder / "run", 1, 2)
    return folder


@pytest.mark.parametrize(
    "statements",
    [
        "assert [info.step for info in schemagen.steps('run')] == [1, 2]",
        "assert list(schemagen.follow('run', after=1, timeout=0)) == [2]",
        "assert schemagen.cli.main(['diff', 'run/1', 'run/2']) == 1",
    ],
    ids=["steps", "follow", "diff"],
)
def test_a_reader_is_light(folder, statements):
    assert heavy_imports(folder, statements) == set()


def test_show_is_light(folder):
    assert heavy_imports(folder, "assert schemagen.cli.main(['show', 'run']) == 0") == set()


def test_health_and_statistics_need_only_numpy(folder):
    health = "assert schemagen.cli.main(['health', 'run']) == 0"
    assert heavy_imports(folder, f"{health}\nassert schemagen.statistics('run')[2]") == {"numpy"}


def test_load_needs_neither_flax_nor_orbax(folder):
    imported = heavy_imports(folder, "assert schemagen.load('run')['model/small'].any()")
    assert imported == {"jax", "numpy", "tensorstore"}
