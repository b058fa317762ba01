"""What it costs a save to notice a changed Frozen leaf: `python -m benchmarks.frozen`."""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.sizes import sized
from benchmarks.tables import heading, row
from tests.support.project import generate

LEAVES, SHAPE = sized((60, (2048, 2048)), (2, (8, 8)))  # 1 GB.
FIELDS = 'base: Frozen = Frozen(under="base")\nadapter: Params = Params(under="adapter")'


def waits(state: dict[str, Any], train_step: Callable[[Any], Any]) -> list[float]:
    """For how long each of six saves blocks."""
    seconds = []
    with tempfile.TemporaryDirectory() as run, generate(FIELDS).open_manager(run, state) as manager:
        for step in range(6):
            state = jax.block_until_ready(train_step(state))
            start = time.perf_counter()
            manager.save(state, step=step)
            seconds.append(time.perf_counter() - start)
            manager.wait()
    return seconds


def main() -> None:
    base = [jax.random.normal(jax.random.key(seed), SHAPE) for seed in range(LEAVES)]
    state = {"base": base, "adapter": jnp.ones(8)}
    same = waits(state, lambda state: state)
    new = waits(state, lambda state: jax.tree.map(jnp.copy, state))
    heading("The first save")
    row("A later save blocks: the same base arrays", statistics.median(same[1:]), same[0])
    row("A later save blocks: new arrays of the same values", statistics.median(new[1:]), new[0])


if __name__ == "__main__":
    main()
