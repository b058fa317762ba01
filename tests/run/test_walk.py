"""Whatever happens to a run, each step that it keeps restores exactly."""

import random

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from tests.support.walk import Walk


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.filterwarnings("ignore::schemagen.SchemagenWarning")
@pytest.mark.parametrize(
    "seed", [*range(6), 8, 18]
)  # Each fix that was taken out failed one of these.
def test_every_kept_step_restores_exactly(tmp_path, seed):
    """Every other seed has both tiers. tests/hosts takes such a walk on two hosts."""
    mesh = Mesh(np.reshape(jax.devices()[:1], (1,)), ("replica",)) if seed % 2 else None
    Walk(tmp_path, random.Random(seed), mesh).go(40)
