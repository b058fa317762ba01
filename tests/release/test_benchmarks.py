"""Each benchmark runs, on tiny inputs. tests/bucket and tests/downloads run the others."""

import re

import pytest

from tests.support.processes import run_benchmark
from tests.support.project import REPOSITORY

pytestmark = pytest.mark.slow

MAKEFILE = (REPOSITORY / "Makefile").read_text()
ON_A_DISK = re.findall(r"^\t\$\(BIN\)/python -m (benchmarks\.\w+)", MAKEFILE, re.MULTILINE)


def test_the_main_one_compares_every_peer_and_draws_its_chart(tmp_path):
    output = run_benchmark("benchmarks", "--chart", tmp_path / "chart.svg")
    assert len(re.findall(r"\| transformer \| (?:fresh|warm) \|(?:.*?\([\d.]+\)){4}", output)) == 4
    assert "Restore: transformer" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("name", [name for name in ON_A_DISK if name != "benchmarks.weights"])
def test_it_prints_figures(name):
    assert re.search(r"\d (s|ms|MiB|KiB)\b", run_benchmark(name))
