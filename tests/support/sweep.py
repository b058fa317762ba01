"""Fails every request of a run's life in turn: `python -m tests.support.sweep disk|bucket [N]`.

A life opens a manager, starts or resumes, and saves one step, which deletes an older one or thins a
milestone. After each fault is cleared, the run must resume from its newest committed step, exactly,
and the milestone must be whole or thinned. `N` takes a seeded sample. `bucket` needs
`tests/bucket/run` or `run-s3`.
"""

import collections
import ctypes
import errno
import functools
import itertools
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

import schemagen
from generated import ppo
from schemagen.storage.files import locate
from tests.support import bucket

FOREVER = 10**9
MILESTONE = 2  # It is saved without `thin`, so that thinning must copy its weights.
processes = multiprocessing.get_context("forkserver")  # So that a life costs no imports.


def state(step):
    weights = np.random.default_rng(step).standard_normal(2048)
    return {
        "params": {"policy": weights},
        "optimizer_state": {"mu": -weights},
        "key": np.arange(3) + step,
        "updates": step,
    }


def is_exact(restored):
    expected = state(restored.step)
    pairs = (
        (x["params"]["policy"], x["optimizer_state"]["mu"], x["key"])
        for x in (restored.state, expected)
    )
    return all(map(np.array_equal, *pairs))


def check_milestone(run):
    """Returns whether it is thinned. Either way its weights are exact, for plain Orbax too."""
    step, weights = f"{run}/{MILESTONE}", state(MILESTONE)["params"]["policy"]
    arrays = schemagen.load(step)
    assert np.array_equal(arrays["params/policy"], weights)
    if "://" not in run:
        tree = ocp.PyTreeCheckpointer().restore(f"{step}/state")
        assert np.array_equal(tree["policy"]["params"]["policy"], weights)
    return "optimizer_state/mu" not in arrays


def live(run, commit_file, tell=lambda news: None, thin=True):
    options = {"keep": 2, "keep_every": MILESTONE, "thin": thin, "commit_file": commit_file}
    with ppo.open_manager(run, lambda: state(0), **options) as manager:
        restored = manager.restore_or_init()
        tell(("resumed", restored.step, is_exact(restored)))
        manager.save(state(restored.step + 1))
        manager.wait()
        tell(("committed", restored.step + 1))


def child(run, commit_file, pipe, disk_fault):
    warnings.simplefilter("ignore")
    if disk_fault:
        ctypes.CDLL(None).faults_arm(run.encode(), *map(ctypes.c_long, disk_fault))
    try:
        live(run, commit_file, pipe.send)
    except schemagen.StorageError:
        pipe.send(("refused",))
    if disk_fault:
        pipe.send(("calls", ctypes.CDLL(None).faults_calls()))


class Disk:
    FAULTS = {"one EIO": (1, errno.EIO), "lasting ESTALE": (FOREVER, errno.ESTALE), "kill": (1, 0)}  # noqa: RUF012

    def __init__(self, root, commit_file):
        self.run, self.commit_file = f"{root}/run", commit_file

    def wipe(self):
        shutil.rmtree(self.run, ignore_errors=True)

    def reset(self, files):
        self.wipe()
        for name, data in files.items():
            file = Path(self.run, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)

    def live(self, fault, skip):
        """What the life told, and how many requests it made."""
        process, pipe = start(self, (skip, *self.FAULTS[fault]))
        news = finish(process, pipe, fault == "kill")
        return news, news.pop("calls", [skip + 1])[0]


class Bucket:
    FAULTS = {"one 403": (1, 403), "lasting 503": (FOREVER, 503), "kill": (FOREVER, "hold")}  # noqa: RUF012
    run, commit_file, wipe = f"{bucket.URL}/run", False, staticmethod(bucket.wipe)

    def reset(self, files):
        self.wipe()
        locate(self.run).write(files)

    def live(self, fault, skip):
        count, status = self.FAULTS[fault]
        bucket.control("reset")
        bucket.control("fault", status=status, count=count, skip=skip)
        process, pipe = start(self, None)
        if fault == "kill" and bucket.await_fault(lambda: not process.is_alive()):
            process.kill()
        news = finish(process, pipe, fault == "kill")
        bucket.control("clear")
        return news, bucket.control("counts")["total"]


def start(storage, disk_fault):
    ours, theirs = processes.Pipe(False)
    process = processes.Process(
        target=child, args=(storage.run, storage.commit_file, theirs, disk_fault)
    )
    process.start()
    return process, ours


def finish(process, pipe, may_be_killed):
    process.join(120)
    assert process.exitcode == 0 or (may_be_killed and process.exitcode == -9), process.exitcode
    news = {}
    try:
        while pipe.poll():
            name, *values = pipe.recv()
            news[name] = values
    except EOFError:
        pass
    return news


@functools.cache
def earlier_files(storage, steps):
    """The files of a run after so many lives. Copying them costs less than living again."""
    storage.wipe()
    for _ in range(steps):
        live(storage.run, storage.commit_file, thin=False)
    run = locate(storage.run)
    return {name: (run / name).read() for name in run.walk()}


def trial(storage, steps, fault, skip):
    storage.reset(earlier_files(storage, steps))
    news, requests = storage.live(fault, skip)
    assert news.get("resumed", [steps, True]) == [steps, True], news
    if steps > MILESTONE:
        check_milestone(storage.run)

    after = []
    live(storage.run, storage.commit_file, after.append)
    (_, step, exact), _ = after
    assert exact and step in ({steps + 1} if "committed" in news else {steps, steps + 1}), (
        news,
        after,
    )
    for kept in filter(None, (step, step + 1)):
        assert is_exact(ppo.restore(storage.run, lambda: state(0), step=kept))
    if steps > MILESTONE:
        assert check_milestone(storage.run)
        left = locate(f"{storage.run}/{MILESTONE}").walk()
        assert not [x for x in left if "ocdbt.process" in x and "_thinned/" not in x], left
    assert list(schemagen.statistics(storage.run))[-2:] == [x for x in (step, step + 1) if x]
    names = locate(storage.run).list()
    assert not [x for x in names if "." in x and int(x.partition(".")[0]) <= step], names
    outcome = (
        "finished" if "committed" in news else "StorageError" if "refused" in news else "killed"
    )
    return outcome, requests


def sweep(storage, sample):
    """For each fault, how the lives ended. Every one was resumed exactly, or this raises."""
    cases = []
    for steps in (0, 2, 3):
        _, requests = trial(storage, steps, "kill", FOREVER)
        assert requests > 20
        cases += itertools.product([steps], storage.FAULTS, range(requests))
    tally = collections.defaultdict(collections.Counter)
    chosen = random.Random(0).sample(cases, sample) if sample else cases
    print(f"Running {len(chosen)} of {len(cases)} cases.", file=sys.stderr)
    start = time.monotonic()
    for done, case in enumerate(chosen, 1):
        try:
            tally[case[1]][trial(storage, *case)[0]] += 1
        except Exception as error:
            error.add_note(f"Steps before, fault and request: {case}")
            raise
        if done % 25 == 0 or done == len(chosen):
            pace = (time.monotonic() - start) / done
            print(f"{done} of {len(chosen)}, {pace:.2f} s each", file=sys.stderr)
    return {fault: dict(outcomes) for fault, outcomes in tally.items()}


def main(kind, sample=0):
    os.environ |= {
        "SCHEMAGEN_RETRY_SECONDS": "0.6" if kind == "disk" else "0.1",
        "JAX_PLATFORMS": "cpu",
    }
    warnings.simplefilter("ignore", schemagen.SchemagenWarning)
    preloaded = ["generated.ppo", "tests.support.bucket"]
    if kind == "bucket":
        preloaded.append("boto3" if bucket.IS_S3 else "google.cloud.storage")
    processes.set_forkserver_preload(preloaded)
    with tempfile.TemporaryDirectory() as root:
        storages = {"bucket": Bucket()}
        if kind == "disk":
            source, library = Path(__file__).with_name("faults.c"), f"{root}/faults.so"
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
            os.environ["LD_PRELOAD"] = library
            storages = {"disk, by rename": Disk(root, False), "disk, by marker": Disk(root, True)}
        for name, storage in storages.items():
            print(f"{name}: {sweep(storage, int(sample))}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
