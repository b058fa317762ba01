"""What a save costs when the state or the job is large: `python -m benchmarks.scale_save`."""

import contextlib
import math
import pickle
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np

from benchmarks.coordinator import Simulated
from benchmarks.sizes import sized
from benchmarks.tables import heading, row
from schemagen.checkpoint.save.pending import PendingSave
from schemagen.hosts import Channel
from tests.support.processes import run_hosts
from tests.support.project import generate

SHAPE = sized((2048, 2048), (8, 8))
FIELDS = "all: Aux = Aux()"
HOSTS, LEAVES = sized((256, 10_000), (3, 3))
SAVES = sized(7, 1)  # After the first, which compiles and touches memory.


def over_host_memory() -> None:
    state = [jax.random.normal(jax.random.key(seed), SHAPE) for seed in range(64)]
    nbytes = sum(array.nbytes for array in jax.block_until_ready(state))
    limits = {"quarter": nbytes // 4, "all": nbytes}
    times: dict[str, list[float]] = {name: [] for name in limits}
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        managers = {}
        for name, limit in limits.items():
            manager = generate(FIELDS).open_manager(f"{root}/{name}", state, host_memory=limit)
            managers[name] = stack.enter_context(manager)
        for step in range(1 + SAVES):
            for name, manager in managers.items():  # In turn, since the disk's speed drifts.
                start = time.perf_counter()
                manager.save(state, step=step)
                manager.wait()
                times[name].append(time.perf_counter() - start)
    quarter, whole = (statistics.median(times[name][1:]) for name in limits)
    heading("A save that fits")
    row("Save 1 GB, four times `host_memory`", quarter, whole)


def replicated() -> None:
    """Four processes on the accelerator's side of the code, with a copy for each transfer."""
    with tempfile.TemporaryDirectory() as root:
        hosts = run_hosts(
            "replicated_waits", root, 16, 4 * math.prod(SHAPE), SAVES, hosts=sized(4, 2)
        )

    def worst(state: str, figure: str) -> float:
        return float(max(host[state][figure] for host in hosts))

    heading("Its own quarter alone")
    row(
        "Four hosts, 1 GB replicated: the wait",
        worst("replicated", "wait"),
        worst("sharded", "wait"),
    )
    fetched = worst("replicated", "fetched") / 2**20
    row("What a host fetches", fetched, worst("sharded", "fetched") / 2**20, unit="MiB")


def many_hosts() -> None:
    """Each simulated host sends the report of a real save. Shards do not add to its size."""
    state = [np.full(8, number, np.float32) for number in range(LEAVES)]
    spy = mock.patch.object(PendingSave, "seal", autospec=True, side_effect=PendingSave.seal)
    with spy as seal, tempfile.TemporaryDirectory() as run:
        generate(FIELDS).save(run, state, step=1)
    pending, (share,), drifted = seal.call_args.args

    def report(host: int) -> None:
        channel = Channel("shares", Simulated(host, HOSTS))
        channel.agree(lambda: share, lambda shares: bool(pending.seal(shares, drifted)))

    with ThreadPoolExecutor(HOSTS) as pool:
        start = time.perf_counter()
        list(pool.map(report, range(HOSTS)))
        seconds = time.perf_counter() - start
    megabytes = (HOSTS - 1) * len(pickle.dumps(share)) / 1e6
    print("\n| Hosts | Leaves | Host 0 receives | Until the manifest is made |\n|--:|--:|--:|--:|")
    print(f"| {HOSTS} | {LEAVES:,} | {megabytes:.0f} MB | {seconds:.2f} s |")


def start_coordinator() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    jax.distributed.initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    start_coordinator()
    many_hosts()
    over_host_memory()
    replicated()
