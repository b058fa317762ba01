"""Real processes, on loopback only."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.project import REPOSITORY, Result

LAUNCH_SECONDS = 120


def start(scenario, *arguments, **options):
    command = [sys.executable, "-m", "tests.support.scenarios", scenario, *map(str, arguments)]
    env = os.environ | options.pop("env", {})
    if "TEST_HOST" in env:  # Cached collectives hang between CPU hosts.
        env.pop("JAX_COMPILATION_CACHE_DIR", None)
    return subprocess.Popen(command, cwd=REPOSITORY, env=env, text=True, **options)


def run_alone(scenario, *arguments):
    with start(scenario, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            out, err = process.communicate(timeout=LAUNCH_SECONDS)
        finally:
            process.kill()
    return Result(process.returncode, out, err)


def run_hosts(scenario, *arguments, hosts=2, killed=False):
    """Returns what the scenario returned on each host, unless it is to be `killed`."""
    # JAX gives gloo no address, so it listens wherever the host name points.
    assert socket.gethostbyname(socket.gethostname()).startswith("127."), (
        "the host name is not loopback"
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        logs = [f"{folder}/{host}.log" for host in range(hosts)]
        processes = []
        try:
            for host, name in enumerate(logs):
                with open(name, "w") as log:
                    env = {"TEST_HOST": f"{host} {hosts} {port}"}
                    processes.append(start(scenario, *arguments, env=env, stdout=log, stderr=log))
            deadline = time.monotonic() + LAUNCH_SECONDS
            while (
                None in (codes := [p.poll() for p in processes])
                and time.monotonic() < deadline
                and not any(codes)
            ):
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        outputs = [Path(name).read_text() for name in logs]
    if killed:
        assert -9 in codes, outputs
        return None
    assert codes == [0] * hosts, f"{codes}\n" + "\n".join(text[-3000:] for text in outputs)
    return [json.loads(text.partition("RESULT ")[2].splitlines()[0]) for text in outputs]


def run_benchmark(module, *arguments):
    """Returns what a benchmark prints for tiny inputs."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    env = os.environ | {"BENCH_TINY": "1"}
    result = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout
