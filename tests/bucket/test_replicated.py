"""Several hosts restore a replicated state from a bucket."""

import pytest

from tests.support import bucket
from tests.support.processes import run_hosts

pytestmark = pytest.mark.slow

RUN = f"{bucket.URL}/run"


def test_each_byte_is_read_once_and_reaches_every_host():
    """Each host's generated module lies in another folder, so their call stacks differ."""
    for result in run_hosts("replicated_restore", RUN, 20):
        assert result["differing"] == []
        assert 0.8 < result["bytes read"] / result["state bytes"] < 1.2
        assert 1 <= result["compilations"] <= 3


def test_a_bad_read_on_one_host_raises_on_both():
    first, second = run_hosts("replicated_faults", RUN)
    for result in (first, second):
        assert result["fail"].startswith("StorageError") and "cable" in result["fail"]
        assert result["spoil"].startswith("DamageError") and "weights/large" in result["spoil"]
        assert result["differing"] == []
