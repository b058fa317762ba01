"""The benchmarks that need a bucket run, on tiny inputs."""

import json
import re

import pytest

from tests.support import bucket
from tests.support.processes import run_benchmark


def test_a_save_and_a_restore():
    peer = "boto3" if bucket.IS_S3 else "schemagen"
    works = json.loads(run_benchmark("benchmarks.bucket", peer, "transformer"))
    assert [figures["warm seconds"] > 0 for figures in works.values()] == [True, True]


if not bucket.IS_S3:

    @pytest.mark.parametrize("name", ["benchmarks.life", "benchmarks.scale_restore"])
    def test_it_prints_figures(name):
        assert re.search(r"\d (s|MiB)\b", run_benchmark(name))
