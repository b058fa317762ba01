"""What many hosts cost JAX's real coordination service: `python -m benchmarks.coordinator`.

One process is the coordinator. In another, each simulated host is a thread with a channel of its
own. They agree as often as 20 saves do, and are then all preempted at once.
"""

import collections
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.sizes import sized
from schemagen.hosts import Channel, Notice, Service

ROUNDS = sized(7 * 20, 2)
calls: collections.Counter[int] = collections.Counter()


class Simulated(Service):
    def __init__(self, host: int, hosts: int) -> None:
        self._host, self._hosts = host, hosts

    host = property(lambda self: self._host)
    hosts = property(lambda self: self._hosts)

    @property
    def client(self) -> Any:
        calls[self._host] += 1
        return super().client


def simulate(name: str, hosts: int, rounds: int) -> tuple[float, int]:
    """The calls of one round and of the preemption, over all hosts."""
    channels = [Channel(name, Simulated(host, hosts)) for host in range(hosts)]
    rumours = [Notice(channel.fork()) for channel in channels]

    def agree(channel: Channel) -> None:
        for _ in range(rounds):
            assert channel.agree(lambda: 1, sum) == hosts

    def preempt(notice: Notice) -> None:
        notice.post()
        assert notice.is_due() or notice.is_due()

    with ThreadPoolExecutor(hosts) as pool:
        time.sleep(0.5)
        calls.clear()
        list(pool.map(agree, channels))
        agreeing = calls.total()
        list(pool.map(preempt, rumours))
    return agreeing / rounds, calls.total() - agreeing


def kibibytes(process: int) -> int:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def join(port: int, process: int) -> None:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def main() -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", __spec__.name, str(port)]) as coordinator:
        join(port, 1)
        print("| Hosts | Calls a round | Calls to preempt | Keys left | Coordinator's growth |")
        print("|--:|--:|--:|--:|--:|")
        for hosts in sized((16, 256), (3,)):
            simulate(f"warm{hosts}", hosts, ROUNDS)
            before = kibibytes(coordinator.pid)
            a_round, preempting = simulate(f"run{hosts}", hosts, ROUNDS)
            growth = kibibytes(coordinator.pid) - before
            client = Service().client
            left = sum(
                len(client.key_value_dir_get_bytes(f"schemagen/run{hosts}{x}/")) for x in ("", ".0")
            )
            print(f"| {hosts} | {a_round:.0f} | {preempting} | {left} | {growth} KiB |", flush=True)
        Service().publish("done", None)
        jax.distributed.shutdown()


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    if sys.argv[1:]:
        join(int(sys.argv[1]), 0)
        Service().wait("done", forever=True)
    else:
        main()
