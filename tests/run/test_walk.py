"""Whatever happens to a run, each step that it keeps restores exactly."""

import random

import pytest

from tests.support.walk import Walk


@pytest.mark.filterwarnings("ignore::schemagen.SchemagenWarning")
@pytest.mark.parametrize("seed", range(6))
def test_every_kept_step_restores_exactly(tmp_path, seed):
    """tests/hosts takes the same walk over both tiers."""
    Walk(tmp_path, random.Random(seed)).go(40)
