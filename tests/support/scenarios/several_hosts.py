"""Saves, restores and failures that the hosts must agree on."""

import contextlib
import functools
import itertools
import os
import random
import shutil
import signal
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import schemagen
from schemagen import hosts as hosts_of_ours
from schemagen.hosts.machine import default_budget, memory_limits
from tests.support import states
from tests.support.damage import flip_largest_chunk, names
from tests.support.history import crashing
from tests.support.project import generate, run
from tests.support.scenarios import HOST
from tests.support.scenarios.common import (
    barrier,
    file_size_limit,
    fingerprint,
    mesh,
    module,
    outcome,
    sharded,
)
from tests.support.scenarios.exits import sigterm_after_close
from tests.support.scenarios.replicas import count_held_bytes
from tests.support.walk import Walk


def hosts_save_and_fail(root):
    import grain

    root, results = Path(root), {}
    with jax.set_mesh(mesh()):
        state = sharded()
    state["model"].rngs = nnx.Rngs(1)  # Outside the mesh, so each host has arrays of its own.
    data = iter(grain.MapDataset.range(100)[HOST::2].to_iter_dataset())
    for _ in range(3 + HOST):
        next(data)
    module.save(root / "run", state, step=1, extras={"data": data, "note": "same"})
    again = iter(grain.MapDataset.range(100)[HOST::2].to_iter_dataset())
    restored = module.restore(root / "run", lambda: sharded(2), mesh=mesh(), extras={"data": again})
    table = "model/table"
    results["exact"] = fingerprint(restored.state)[table] == fingerprint(state)[table]
    results["next example"] = int(next(again))

    shards = grain.sharding.ShardByJaxProcess()
    elastic = grain.experimental.ElasticIterator(grain.MapDataset.range(100), 4, shards)
    next(elastic), next(elastic)
    module.save(root / "elastic", state, step=1, extras={"data": elastic})

    diverged = {"model": states.Bag(n=nnx.Variable(np.array(HOST)))}
    results["diverged"] = outcome(lambda: module.save(root / "drift", diverged, step=2))
    results["one-sided"] = outcome(
        lambda: module.save(
            root / "run", state | {f"stray{i}": nnx.Param(1) for i in range(HOST)}, step=2
        )
    )
    results["steps"] = outcome(lambda: module.save(root / "run", state, step=2 + HOST))
    results["exists"] = outcome(lambda: module.save(root / "run", state, step=1))

    with module.open_manager(root / "full", sharded, mesh=mesh(), every=1000) as manager:
        with file_size_limit(3000) if HOST == 1 else contextlib.nullcontext():
            manager.save(state, step=0)
            for step in range(1, 900):
                barrier()
                time.sleep(0.02)
                if failure := outcome(lambda step=step: manager.save(state, step=step)):
                    break
        results["failed write"] = {"step": step, "error": failure, "latest": manager.latest_step()}

    with (
        pytest.raises(schemagen.Preempted),
        module.open_manager(root / "preempted", sharded, mesh=mesh(), every=10_000) as manager,
    ):
        for step in range(7, 7000, 7):
            barrier()
            if (HOST, step) == (1, 35):
                signal.raise_signal(signal.SIGTERM)
            manager.save(state, step=step)
            if manager.preempted:
                break
        results["preempted"] = {"step": step, "saved": names(root / "preempted")}

    if HOST == 0:
        shutil.copytree(root / "run", root / "flipped")
        flip_largest_chunk(root / "flipped/1/state/ocdbt.process_1")
    barrier()
    results["flipped"] = outcome(lambda: module.restore(root / "flipped", sharded, mesh=mesh()))
    results["after close"] = sigterm_after_close(root / "closed")
    return results


def four_hosts(root):
    """Data-parallel: one leaf is sharded over two of the hosts' axes, and the rest replicated."""
    root, grid, results = Path(root), mesh((2, 4)), {}

    def build(seed=9):
        model = sharded(seed, (None, "model"))["model"]
        model.copies = nnx.List([nnx.Param(jnp.full(1 << 14, seed + n + 0.0)) for n in range(8)])
        return {"model": model}

    with jax.set_mesh(grid):
        state = build(1)
    options = {"mesh": grid, "every": 2, "keep": 1, "local_directory": root / f"local{HOST}"}
    held = count_held_bytes()
    open_run = functools.partial(
        module.open_manager, f"{root}/run", build, host_memory=1 << 17, **options
    )
    with pytest.raises(schemagen.Preempted), open_run() as manager:
        manager.restore_or_init()
        for step in itertools.count(1):
            barrier()
            if (HOST, step) == (3, 4):
                signal.raise_signal(signal.SIGTERM)
            manager.save(state, step=step)
            if manager.preempted:
                break
    results["held"] = sum(held.values())
    with crashing(open_run()) as manager:
        manager.restore_or_init()
        manager.save(state, step=101)
        for name, number in (("local", None), ("persistent", step)):
            restored = manager.restore(step=number)
            results[name] = {
                "step": restored.step,
                "exact": fingerprint(restored.state) == fingerprint(state),
            }
    return results


def whole_life(root):
    """A warm start, saves by the clock, a NaN on one host, and rollbacks, over both tiers."""
    root, results = Path(root), {}

    def at(seed):
        with jax.set_mesh(mesh()):
            return sharded(seed, (None, "model"))

    def target():
        return sharded(99, (None, "model"))

    def opened(**options):
        options |= {"mesh": mesh(), "local_directory": root / f"local{HOST}"}
        return crashing(module.open_manager(root / "run", target, **options))

    module.save(root / "start", at(7), step=5)
    with module.open_manager(root / "timed", target, mesh=mesh(), every_seconds=0.3) as manager:
        results["timed"] = []
        for step in range(1, 40):
            barrier()
            time.sleep(0.02 * (1 + HOST))
            results["timed"] += [step] * manager.save(at(1), step=step)
    with module.open_manager(root / "idle", target, mesh=mesh(), every="idle") as manager:
        results["idle"] = []
        for step in manager.until(60):
            barrier()
            time.sleep(0.02)
            results["idle"] += [step] * manager.save(at(1))
    with opened(every=2, keep_best=schemagen.Best("loss")) as manager:
        started = fingerprint(manager.restore_or_init(init_from=root / "start").state)
        results["warm"] = started["model/table"] == fingerprint(at(7))["model/table"]
        for step in range(1, 8):
            manager.save(at(step), step=step, metrics={"loss": abs(step - 2)})
        restored = manager.rollback(schemagen.Best("loss"))
        results["rolled back"] = {
            "step": restored.step,
            "exact": fingerprint(restored.state) == fingerprint(at(2)),
            "latest": manager.latest_step(),
        }
        for step in (3, 4, 5):
            manager.save(at(10 + step), step=step)
    if HOST == 0:
        assert run("rollback", root / "run", 2).code == 0
    barrier()
    with warnings.catch_warnings(record=True) as caught, opened(every=100) as manager:
        results["from a shell"] = manager.restore_or_init().step
        manager.save(jax.tree.map(lambda x: x * np.nan if x.ndim == 2 else x, at(3)), step=3)
        manager.wait()
    with opened(every=100) as manager:  # A local step from after the rollback stays.
        results["after it"] = manager.restore_or_init().step
    results["warned"] = [
        word for word in ("rolled back", "NaN") if any(word in str(x.message) for x in caught)
    ]
    return results


def real_machines(root):
    """Hosts with disks of their own, and hosts that disagree about what is valid."""
    root, results = Path(root), {}
    with jax.set_mesh(mesh()):
        state = sharded()
    for step in (1, 2):
        module.save(root / "disk0/run", state, step=step)
    if HOST == 1:
        shutil.copytree(root / "disk0/run/1", root / "disk1/run/1")
    os.chdir(root / f"disk{HOST}")
    own = "/proc/self/cwd/run"  # One path, and another folder on each host.
    with module.open_manager(own, sharded, mesh=mesh(), keep=1) as manager:
        results["resume"] = outcome(manager.restore_or_init)
        manager.save(state, step=3)
        results["save"] = outcome(manager.wait)
    barrier()
    results["left"] = names(own)

    with module.open_manager(root / "run", sharded, mesh=mesh(), every=2) as manager:

        def save(step, **options):
            return outcome(lambda: manager.save(state, step=step, **options))

        for host in (0, 1):
            metrics = {"loss": "high" if host == HOST else 1.0}
            results[f"host {host}"] = {
                "metrics": save(2, metrics=metrics),
                "step": save(2.5 if host == HOST else 2),
                "not due": save(1, metrics=metrics),
                "next due": save(2),
            }
        results["afterwards"] = {"saved": save(2), "latest": manager.latest_step()}
    least = min(limit.nbytes for limit in memory_limits())
    results["share of memory"] = round(least / default_budget(hosts_of_ours.main))
    return results


class Loader:
    def __init__(self):
        self.position = 100 * HOST

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, stored):
        self.position = stored["position"]


def whole_run(root):
    """The loop on two hosts, of which one gets Slurm's signal."""
    job, heard = generate(options='may_change=["rank"]'), []
    with jax.set_mesh(mesh()):
        state = sharded()

    def live(config, signal_at=None):
        options = {
            "every": 100,
            "signals": ["SIGUSR1"],
            "on_commit": lambda x: heard.append(x.step),
        }
        ending = pytest.raises(schemagen.Preempted) if signal_at else contextlib.nullcontext()
        with (
            ending,
            job.open_manager(root, sharded, mesh=mesh(), config=config, **options) as manager,
        ):
            extras = {"data": Loader()}
            start = manager.restore_or_init(extras=extras).number
            for step in manager.until(30):
                barrier()
                if (HOST, step) == (1, signal_at):
                    signal.raise_signal(signal.SIGUSR1)
                extras["data"].position += 1
                manager.save(state, extras=extras)
        return {"from": start, "to": step, "position": extras["data"].position - 100 * HOST}

    return {
        "differing": outcome(lambda: live({"lr": HOST})),
        "preempted": live({"lr": 1, "rank": HOST}, signal_at=5),
        "changed": outcome(lambda: live({"lr": 2, "rank": HOST})),
        "finished": live({"lr": 1, "rank": HOST}),
        "heard": heard,
    }


def walk(root, *seeds):
    warnings.simplefilter("ignore", schemagen.SchemagenWarning)
    for seed in seeds:
        Walk(Path(root, seed), random.Random(int(seed)), mesh()).go(40)
    return True


def one_writer(root):
    """Local disks that hold steps of another run or branch, and errors on one host."""
    root, results = Path(root), {}

    def at(seed):
        with jax.set_mesh(mesh()):
            return sharded(seed, (None, "model"))

    def opened(name, disks, **options):
        local = root / f"{disks}{HOST}"
        options |= {"mesh": mesh(), "every": 4, "local_directory": local}
        return module.open_manager(root / name, at(99), **options)

    def live(name, disks, last=0, offset=0):
        """Returns the step that it resumed from, and the seed of that step's values."""
        with warnings.catch_warnings(action="ignore"), crashing(opened(name, disks)) as manager:
            restored = manager.restore_or_init()
            found, start = fingerprint(restored.state), restored.number
            for step in range(start + 1, last + 1):
                manager.save(at(step + offset), step=step)
        return [start, *(seed for seed in (start, start + 50) if fingerprint(at(seed)) == found)]

    def from_a_shell(*arguments):
        assert hosts_of_ours.main.on_host_0(lambda: run(*arguments).code) == 0

    live("b", "own", 4, offset=50)
    live("a", "shared", 7)
    results["another run's disks"] = live("b", "shared")
    for name in ("pruned", "trained"):
        live(name, name, 11)
        from_a_shell("rollback", root / name, 4)
    from_a_shell("prune", root / "pruned", "--set-aside")
    results["pruned"] = live("pruned", "pruned")
    live("trained", "other", 8, offset=50)
    results["trained"] = live("trained", "trained")

    module.save(root / "config", at(1), step=1, config={"lr": 1})
    with opened("config", "config", config={"lr": 2}) as manager:
        results["accept"] = outcome(lambda: manager.restore_or_init(accept=["lr"] * HOST).number)
    try:
        with opened("callback", "callback", on_commit=lambda info: 1 / 0) as manager:
            for step in range(1, 13):
                barrier()
                manager.save(at(step), step=step)
    except Exception as error:
        results["on_commit"] = [step, str(error)]
    return results


def evaluations_of_one_host(root):
    def live(folder, passing):
        best, job = schemagen.Best("val", mode="min"), generate("all: Params = Params()")
        with job.open_manager(folder, [np.zeros(2)], every=4, keep=9, keep_best=best) as manager:
            for step in manager.until(8):
                barrier()
                is_passed = step in (3, 6) and HOST in passing
                manager.save(
                    [np.full(2, float(step))], metrics={"val": step} if is_passed else None
                )

    errors = [outcome(lambda x=x: live(f"{root}/{len(x)}{x[0]}", x)) for x in ((0, 1), (0,), (1,))]
    return [errors, names(f"{root}/20"), names(f"{root}/10")]
