"""States of which several devices or hosts hold a copy."""

import os
import time

import jax
import numpy as np
from jax.sharding import Mesh

import schemagen
from schemagen import hosts as hosts_of_ours
from schemagen.checkpoint.save import fingerprints, snapshot, write
from tests.support import replicated
from tests.support.project import generate
from tests.support.scenarios import HOST
from tests.support.scenarios.common import (
    barrier,
    local_bytes,
    outcome,
)


def count_held_bytes():
    """For each tier's arena, the most that a save has held for the background."""
    held = {}

    def fetch(shards, arena=None):
        if arena is not None:
            held[arena] = max(held.get(arena, 0), sum(shard.nbytes for shard in shards))
        return snapshot.fetch(shards, arena)

    write.fetch = fetch
    return held


def _count_transfers():
    """Takes the accelerator's side, where a transfer is a copy. Gives the bytes of each."""
    sizes, transfer = [], snapshot._transfer

    def copy(arrays):
        sizes.append(sum(array.nbytes for array in arrays.values()))
        return {index: piece.copy() for index, piece in transfer(arrays).items()}

    snapshot.is_on_accelerator = lambda value: isinstance(value, jax.Array)
    snapshot._transfer = copy
    return sizes


def _ramp(size, start, spec, error=0):
    """On one device of each host. `error` is added to this host's first element."""
    devices = {device.process_index: device for device in jax.devices()}
    sharding = jax.NamedSharding(Mesh(list(devices.values()), ("hosts",)), spec)
    values = np.arange(start, start + size, dtype=np.int32)
    values[0] += error
    return jax.make_array_from_callback((size,), sharding, lambda index: values[index]) + 0


def replicas_on_devices(root):
    job, transfers = generate("all: Aux = Aux()"), _count_transfers()

    def build(seed, size=1 << 14, error=0):
        rest = [_ramp(size, seed + number, jax.P()) for number in range(1, 6)]
        return [_ramp(size, seed, jax.P(), error), *rest]

    with job.open_manager(root, build(9)) as manager:
        state = build(1)
        manager.save(state, step=1)
        jax.jit(lambda arrays: [array * 0 for array in arrays], donate_argnums=0)(state)
        results = {"fetched": sum(transfers)}
        restored = manager.restore().state
    results["exact"] = local_bytes(dict(enumerate(restored))) == local_bytes(
        dict(enumerate(build(1)))
    )
    diverged = {
        "the owner": build(1, error=[1, 0, 0][HOST]),
        "another": build(1, error=[0, 0, 1][HOST]),
        "two that cancel": build(1, error=[0, 1, -1][HOST]),
        "two small ones that cancel": build(5, size=8, error=[0, 1, -1][HOST]),
    }
    diverged["a later owner"] = build(1, error=[0, 1, 0][HOST])[::-1]
    for name, state in diverged.items():
        results[name] = outcome(
            lambda name=name, state=state: job.save(f"{root}/{name}", state, step=2)
        )
        stored = schemagen.load(f"{root}/{name}").values()
        own = [np.asarray(leaf.addressable_data(0)).tolist() for leaf in state]
        results[f"{name} is first"] = hosts_of_ours.main.on_host_0(lambda own=own: own) == [
            x.tolist() for x in stored
        ]
    if HOST == 2:
        fingerprints.start_fingerprints = lambda shard: 1 / 0
    results["one device fails"] = outcome(lambda: job.save(root, build(1), step=2))
    results["latest"] = max(int(name) for name in os.listdir(root) if name.isdigit())
    return results


def replicated_waits(root, leaves, size, saves):
    """For benchmarks/scale_save.py. Of a sharded state, a host has only its own share."""
    job, transfers = generate("all: Aux = Aux()"), _count_transfers()
    managers, states_by_name, waits, fetched = {}, {}, {}, {}
    for name, spec in (("sharded", jax.P("hosts")), ("replicated", jax.P())):
        state = [_ramp(int(size), number, spec) for number in range(int(leaves))]
        managers[name] = job.open_manager(f"{root}/{name}", state, keep=1, host_memory=1 << 30)
        states_by_name[name], waits[name] = state, []
    for step in range(1 + int(saves)):
        for name, manager in managers.items():
            transfers.clear()
            barrier()
            start = time.perf_counter()
            manager.save(states_by_name[name], step=step)
            waits[name].append(time.perf_counter() - start)
            manager.wait()
            fetched[name] = sum(transfers)
    results = {}
    for name, manager in managers.items():
        manager.close()
        results[name] = {"wait": float(np.median(waits[name][1:])), "fetched": fetched[name]}
    return results


def replicated_restore(url, leaves):
    return replicated.save_and_restore(url, int(leaves))


def replicated_faults(url):
    return replicated.restore_with_faults(url)
