"""How long the loop waits for a save on eight devices: `python -m benchmarks.loop`.

The state is replicated, so a save also compares its copies.
"""

import statistics
import tempfile
import time

import jax

jax.config.update("jax_num_cpu_devices", 8)

from benchmarks.sizes import sized  # noqa: E402
from tests.support.project import generate  # noqa: E402

LEAVES, SHAPE, SAVES = sized((32, (1024, 1024), 12), (2, (8, 8), 1))  # 128 MiB.


def main() -> None:
    everywhere = jax.NamedSharding(jax.make_mesh((8,), ("data",)), jax.P())
    state = [jax.random.normal(jax.random.key(seed), SHAPE) for seed in range(LEAVES)]
    state = jax.device_put(state, everywhere)
    train_step = jax.jit(lambda state: [x + 1 for x in state], donate_argnums=0)
    alone, with_save = [], []
    with (
        tempfile.TemporaryDirectory() as run,
        generate("all: Aux = Aux()").open_manager(run, state, keep=1) as manager,
    ):
        for step in range(1 + SAVES):
            start = time.perf_counter()
            state = jax.block_until_ready(train_step(state))
            trained = time.perf_counter()
            manager.save(state, step=step)
            returned = time.perf_counter()
            state = jax.block_until_ready(train_step(state))
            alone.append(trained - start)
            with_save.append((returned - trained, time.perf_counter() - trained))
            manager.wait()
    blocked, with_step = map(statistics.median, zip(*with_save[1:], strict=True))
    print(f"\nFrom the second save on, `save` blocks for {blocked:.3f} s on eight devices.")
    step_alone = statistics.median(alone[1:])
    print(f"With the next step it takes {with_step:.3f} s, and a step alone {step_alone:.3f} s.")


if __name__ == "__main__":
    main()
