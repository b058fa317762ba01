"""The time from SIGTERM to the commit, and what pacing costs: `python -m benchmarks.sigterm`.

The job is a jitted loop that never reads the device, as a user writes it.
"""

import itertools
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

from benchmarks.sizes import sized
from tests.support.project import generate

STEP_SECONDS, ROUNDS = sized((0.5, 3), (0.01, 1))
SHORT_STEPS = sized(1000, 3)
JOBS = sized([(1, False), (1, True), (2, False), (2, True)], [(1, True)])  # Hosts, and donation.
TRAINS_FOR = 6 * STEP_SECONDS  # Before the signal.


def make_step(size: int, products: int, *, donates: bool) -> Callable[[Any], Any]:
    def train_step(state: dict[str, jax.Array]) -> dict[str, jax.Array]:
        def multiply(_: int, matrix: jax.Array) -> jax.Array:
            return jnp.tanh(matrix @ matrix / size) + 0.5

        return {"w": jax.lax.fori_loop(0, products, multiply, state["w"])}

    return jax.jit(train_step, donate_argnums=(0,) if donates else ())


def products_for(size: int, seconds: float) -> int:
    """Returns how many products of matrices of that size take so long on this machine."""
    train_step, state = make_step(size, 200, donates=False), {"w": jnp.ones((size, size))}
    jax.block_until_ready(train_step(state))
    start = time.perf_counter()
    jax.block_until_ready(train_step(state))
    return max(round(200 * seconds / (time.perf_counter() - start)), 1)


def job(peer: str, folder: str, products: str, donates: str, cluster: str) -> None:
    """Trains on one host until it is preempted."""
    address, hosts, host = cluster.split()
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, int(hosts), int(host), **options)  # Orbax needs it.
    everywhere = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P())
    state = jax.jit(lambda: {"w": jnp.ones((512, 512))}, out_shardings=everywhere)()
    train_step = make_step(512, int(products), donates=donates == "True")
    state = jax.block_until_ready(train_step(state))
    start = time.perf_counter()
    state = jax.block_until_ready(train_step(state))
    seconds = time.perf_counter() - start
    if peer == "schemagen":
        with generate("all: Params = Params()").open_manager(folder, state, every=10**9) as ours:
            print("STEP", seconds, flush=True)
            for _ in ours.until(10**6):
                state = train_step(state)
                ours.save(state)
    import orbax.checkpoint as ocp

    policy = ocp.checkpoint_managers.PreemptionCheckpointingPolicy()
    options = ocp.CheckpointManagerOptions(save_decision_policy=policy)
    with ocp.CheckpointManager(folder, options=options) as theirs:
        print("STEP", seconds, flush=True)
        for step in itertools.count(1):
            state = train_step(state)
            if theirs.save(step, args=ocp.args.StandardSave(state)):
                return


def preempt(peer: str, products: int, hosts: int, donates: bool) -> tuple[float, float]:
    """Returns the seconds from the signal to the commit, and those of one step."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __spec__.name, peer, folder, str(products), str(donates)]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        jobs = [
            subprocess.Popen([*command, f"{address} {hosts} {host}"], text=True, **pipes)
            for host in range(hosts)
        ]
        try:
            lines = [next(line for line in each.stdout if "STEP" in line) for each in jobs]
            time.sleep(TRAINS_FOR)
            start = time.perf_counter()
            for each in jobs:
                each.terminate()
            while not any(name.isdigit() for name in os.listdir(folder)):
                if all(each.poll() is not None for each in jobs):
                    raise RuntimeError(f"{peer} has ended with {list(Path(folder).iterdir())}.")
                time.sleep(0.02)
            return time.perf_counter() - start, float(lines[0].split()[-1])
        finally:
            for each in jobs:
                each.kill()
                each.wait()


def cost_of_pacing(donates: bool) -> tuple[float, float, float]:
    """Returns the seconds of a short step alone, with `save` but no pacing, and with both."""
    train_step = make_step(256, products_for(256, 0.001), donates=donates)

    def loop(saves: bool) -> float:
        state, module = {"w": jnp.ones((256, 256))}, generate("all: Params = Params()")
        with (
            tempfile.TemporaryDirectory() as run,
            module.open_manager(run, state, every=10**9) as manager,
        ):
            start = time.perf_counter()
            for step in range(1, SHORT_STEPS + 1):
                state = train_step(state)
                if saves:
                    manager.save(state, step=step)
            jax.block_until_ready(state)
            return (time.perf_counter() - start) / SHORT_STEPS

    def unpaced() -> float:
        with mock.patch("schemagen.run.preemption.Pacer.wait", lambda self: None):
            return loop(saves=True)

    trials = [(loop(saves=False), unpaced(), loop(saves=True)) for _ in range(3 * ROUNDS)]
    alone, without, paced = map(statistics.median, zip(*trials, strict=True))
    return alone, without, paced


def main() -> None:
    print("\n| Hosts | Donation | A step | schemagen | Orbax |\n|---|---|--:|--:|--:|")
    for hosts, donates in JOBS:
        products = products_for(512, STEP_SECONDS / hosts)  # The hosts share this machine.
        cells = []
        for peer in ("schemagen", "Orbax"):
            trials = [preempt(peer, products, hosts, donates) for _ in range(ROUNDS)]
            waited, step = map(statistics.median, zip(*trials, strict=True))
            cells += [waited] if cells else [step, waited]
        seconds = " | ".join(f"{cell:.2f} s" for cell in cells)
        print(f"| {hosts} | {'yes' if donates else 'no'} | {seconds} |", flush=True)
    for donates in (False, True):
        alone, without, paced = (1000 * seconds for seconds in cost_of_pacing(donates))
        print(
            f"With donation={donates}, a step takes {alone:.3f} ms alone, {without:.3f} ms with a "
            f"`save` that is not due, and {paced:.3f} ms if that also paces the loop."
        )


if __name__ == "__main__":
    job(*sys.argv[1:]) if sys.argv[1:] else main()
