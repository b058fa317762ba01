"""What the test processes run: `python -m tests.support.scenarios NAME ARGUMENT...`.

Grain and Orbax are imported where they are used, since each costs every process a second.
"""

import contextlib
import faulthandler
import functools
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
HOST = 0
if cluster := os.environ.get("TEST_HOST"):
    HOST, hosts, port = map(int, cluster.split())
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        hosts,
        HOST,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh

import schemagen
from schemagen import hosts as hosts_of_ours
from schemagen.arrays import placement
from schemagen.checkpoint.save import fingerprints, snapshot, write
from schemagen.hosts.machine import default_budget, memory_limits
from schemagen.run.emergency import EmergencyTier
from schemagen.storage import commits
from tests.support import processes, published, replicated, states
from tests.support.damage import flip_largest_chunk, numbered
from tests.support.history import crashing
from tests.support.project import generate, run, standard
from tests.support.walk import Walk

module = standard()
ODD_FLOATS = np.array([0x80000000, 0x00000001, 0x7FA00000, 0x3F800000], np.uint32).view(np.float32)


def mesh(shape=(2, 2)):
    return Mesh(np.reshape(jax.devices(), shape), ("replica", "model"))


def make(seed=0, width=8):
    model = states.Net(nnx.Rngs(seed), width)
    table = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
    model.table = nnx.Variable(jnp.asarray(table), out_sharding=(None, "model"))
    model.weak = nnx.Variable(jnp.full(4, seed + 0.5), out_sharding=("model",))
    model.odd = nnx.Variable(jnp.asarray(ODD_FLOATS if seed == 0 else np.zeros(4, np.float32)))
    return states.with_optimizer(model)


def other():
    return make(9)


def fingerprint(state):
    """The bits of this host's shards."""
    found = {}
    for path, value in states.leaves(state).items():
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        shards = (
            [shard.data for shard in value.addressable_shards]
            if isinstance(value, jax.Array)
            else [value]
        )
        found[path] = [np.asarray(shard).tobytes() for shard in shards]
    return found | {"model/cache": None}


def train(state, start, stop, manager=None):
    with jax.set_mesh(mesh()):
        for step in range(start, stop):
            states.train_step(state, step)
            if manager:
                manager.save(state, step=step + 1)
    return state


def fresh():
    with jax.set_mesh(mesh()):
        return make()


def barrier():
    multihost_utils.sync_global_devices("barrier")


def outcome(action):
    """The error that it raises, or its result."""
    try:
        return action()
    except schemagen.SchemagenError as error:
        return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def file_size_limit(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failing_devices():
    return mock.patch.object(placement, "to_device", side_effect=MemoryError("It is full."))


def open_tiers(root, target=other, schema=module):
    local = Path(root, f"local{HOST}")
    return schema.open_manager(
        Path(root, "run"), target, mesh=mesh(), every=4, local_directory=local
    )


def emergency_first_life(root):
    with crashing(open_tiers(root, make)) as manager:
        train(manager.restore_or_init().state, 0, 6, manager)
        return manager.latest_step()


def emergency_second_life(root):
    import orbax.checkpoint as ocp
    from absl import flags
    from orbax.checkpoint.experimental.emergency import checkpoint_manager as orbax_emergency

    expected, results = fingerprint(train(fresh(), 0, 8)), {}

    def resume(name, harm=None):
        copy = Path(root).with_name(name)
        if HOST == 0:
            shutil.copytree(root, copy)
            harm and harm(copy)
        barrier()
        with warnings.catch_warnings(record=True) as caught, open_tiers(copy) as manager:
            warnings.simplefilter("always", schemagen.SchemagenWarning)
            restored = manager.restore_or_init()
            exact = fingerprint(train(restored.state, restored.step, 8, manager)) == expected
            warned = sum(warning.category is schemagen.SchemagenWarning for warning in caught)
            results[name] = {
                "step": restored.step,
                "exact": exact,
                "warnings": warned,
                "latest": manager.latest_step(),
            }

    # Orbax's own emergency manager reads both tiers.
    abstract = module.abstract_partition(other, mesh=mesh())
    flags.FLAGS.mark_as_parsed()
    ocp.multihost.initialize_distributed_to_device_ids()
    local, persistent = Path(root, f"local{HOST}"), Path(root, "run")
    with orbax_emergency.CheckpointManager(local, persistent, mesh(), abstract) as plain:
        for step in (4, 6):
            state, kernel = (
                module.from_checkpoint(plain.restore(step).state, other),
                "model/stem/kernel",
            )
            exact = fingerprint(state)[kernel] == fingerprint(train(fresh(), 0, step))[kernel]
            results[f"orbax {step}"] = exact

    resume("intact")
    resume("wiped", lambda copy: shutil.rmtree(copy / "local1"))
    resume("flipped", lambda copy: flip_largest_chunk(copy / "local1/6"))
    resume("manifest", lambda copy: (copy / "local1/6/_CHECKPOINT_METADATA").write_text("{"))
    resume("swapped", lambda copy: (copy / "local1/6").rename(copy / "local0/6"))
    resume("only local", lambda copy: shutil.rmtree(copy / "run"))
    return results


def emergency_changes(root):
    import orbax.checkpoint as ocp
    from orbax.checkpoint.experimental.emergency import checkpoint_manager as orbax_emergency

    results = {}
    with open_tiers(root, lambda: make(width=4)) as manager:
        results["mismatch"] = outcome(manager.restore_or_init)
    with open_tiers(root, lambda: make(width=4 + 4 * HOST)) as manager:
        results["one-sided mismatch"] = outcome(manager.restore_or_init)

    def renamed():
        state = other()
        state["model"].count = state["model"].seen
        del state["model"].seen
        state["model"].tokens = nnx.Variable(np.array(5_000_000_000))
        return state

    edits = 'Rename("model/seen", "model/count"), Add("model/tokens")'
    with open_tiers(
        root, renamed, generate(options=f"version=2, migrations={{2: [{edits}]}}")
    ) as manager:
        state = manager.restore().state
        state["model"].tokens.set_value(np.array(6_000_000_000))
        manager.save(state, step=7, extras={"host": HOST})
        restored = manager.restore()
        model = restored.state["model"]
        results["migrated"] = {
            "count": int(model.count[...]),
            "tokens": int(model.tokens.get_value()),
            "extras": restored.extras,
        }
        with failing_devices() if HOST == 1 else contextlib.nullcontext():
            results["failed device"] = outcome(manager.restore)
        results["made durable"] = manager.save(state, step=7, force=True)

    # Written by Orbax's manager alone, before there was `nnx_aux`.
    old, maxtext = Path(root).with_name("old"), standard("maxtext")
    tree = maxtext.to_checkpoint(state := fresh())
    del tree["nnx_aux"]
    tree = jax.tree.map(lambda x: jax.device_put(x, jax.NamedSharding(mesh(), jax.P())), tree)
    (old / f"local{HOST}").mkdir(parents=True)
    with orbax_emergency.CheckpointManager(
        old / f"local{HOST}", old / "run", mesh(), tree
    ) as plain:
        plain.save(3, ocp.args.Composite(state=ocp.args.PyTreeSave(tree)), force=True)
    barrier()
    with warnings.catch_warnings(record=True), open_tiers(old, schema=maxtext) as manager:
        restored = manager.restore_or_init()
    kernel = "model/stem/kernel"
    same = fingerprint(restored.state)[kernel] == fingerprint(state)[kernel]
    results["no aux"] = {
        "tier": restored.path.parent.name,
        "exact": same,
        "initialized": "model/seen" in restored.report.initialized,
    }

    with open_tiers(Path(root).with_name("full")) as manager:
        with file_size_limit(8192) if HOST == 1 else contextlib.nullcontext():
            manager.save(state, step=1)
            results["failed write"] = outcome(manager.wait)
        results["after failure"] = {
            "latest before": manager.latest_step(),
            "saved": manager.save(state, step=1),
            "latest after": manager.latest_step(),
        }
    return results


def edits_after_a_local_resume(root):
    """The only save of this life is made by the function."""
    reset = [schemagen.Drop("model/seen"), schemagen.Add("model/seen")]
    with open_tiers(root) as manager:
        first = manager.restore_or_init(edits=reset)
    state = train(first.state, 6, 7)
    module.save(Path(root, "run"), state, step=7)
    with open_tiers(root) as manager:
        second = manager.restore_or_init(edits=reset)
    return {
        "tiers": [restored.path.parent.name for restored in (first, second)],
        "exact": fingerprint(second.state) == fingerprint(state),
    }


@contextlib.contextmanager
def held_commits(run):
    """Commits in `run` wait until the event is set."""
    released, commit = threading.Event(), commits.ByRename.commit

    def held(self, staging):
        if staging.step.parent.url == str(run):
            assert released.wait(60), "a local save has waited for the persistent one"
        commit(self, staging)

    commits.ByRename.commit = held
    try:
        yield released
    finally:
        released.set()
        commits.ByRename.commit = commit


def slow_persistent_tier(root):
    root, results, announced = Path(root), {}, []

    def state_of(step):
        with jax.set_mesh(mesh()):
            return sharded(step, (None, "model"))

    def steps_in(folder):
        barrier()
        found = sorted(int(name) for name in os.listdir(root / folder) if name.isdigit())
        barrier()
        return found

    def is_exact(step):
        return fingerprint(manager.restore(step=step).state) == fingerprint(state_of(step))

    options = {"mesh": mesh(), "every": 4, "local_directory": root / f"local{HOST}"}
    manager = module.open_manager(root / "run", state_of(99), on_commit=announced.append, **options)
    with manager:
        with held_commits(root / "run") as released:
            for step in (4, 5, 6, 7):
                manager.save(state_of(step), step=step)
            results["local while held"] = max(steps_in("local1")) >= 6
            results["persistent while held"] = steps_in("run")
            released.set()
            manager.save(state_of(8), step=8)
            results["first before second"] = 4 in steps_in("run")
        results["exact"] = [is_exact(4), is_exact(8)]

        with held_commits(root / "run"):
            manager.save(state_of(12), step=12)
            if HOST == 0:  # As another job does, when it takes the step over.
                for claim in root.glob("run/12.*/_SCHEMAGEN_CLAIM"):
                    claim.unlink()
        results["failure"] = outcome(manager.wait).partition(":")[0]
        results["after failure"] = [manager.latest_step(), steps_in("run")]
        manager.save(state_of(12), step=12)
        results["saved again"] = [manager.latest_step(), steps_in("run")]
    results["announced"] = [info.step for info in announced]

    if HOST == 0:  # As if the job had been killed between the two commits.
        (root / "run/12/commit_success.txt").rename(root / "run/12/_SCHEMAGEN_CLAIM")
    barrier()
    with crashing(module.open_manager(root / "run", state_of(99), **options)) as manager:
        with warnings.catch_warnings(action="ignore"):
            manager.save(manager.restore_or_init().state, step=12, force=True)
        results["made durable"] = [is_exact(12), steps_in("run")]
        for step in (16, 17):
            manager.save(state_of(step), step=step)

    if HOST == 0:  # As if the job had been killed after step 17 had overtaken step 16.
        (root / "run/16").rename(root / "run/16.orbax-checkpoint-tmp-0123abcd")
    barrier()
    with crashing(module.open_manager(root / "run", state_of(99), **options)) as manager:
        with warnings.catch_warnings(record=True, action="always") as caught:
            manager.restore_or_init()
        results["missed"] = ["before step 16 was" in str(each.message) for each in caught]
        for step in (18, 19):
            manager.save(state_of(step), step=step)
        results["made up for"] = [is_exact(18), steps_in("run")]

    with module.open_manager(root / "run", state_of(99), **options) as manager:
        state = manager.restore(step=18).state
        refusal = outcome(lambda: manager.save(state, step=19, force=True))
    results["behind the local tier"] = [refusal.partition(":")[0], steps_in("run")]

    # The local save has failed, and Ctrl-C comes while the persistent one is awaited.
    with module.open_manager(root / "run", state_of(99), **options) as manager:
        manager.restore_or_init()
        error = schemagen.StorageError("No room.")
        failing = mock.patch.object(EmergencyTier, "note_commit", side_effect=error)
        with held_commits(root / "run"), failing, contextlib.suppress(KeyboardInterrupt):
            manager.save(state_of(20), step=20)
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            manager.wait()
        results["heard after Ctrl-C"] = ["No room." in outcome(manager.wait), is_exact(20)]
    return results


def timed_tiers(run, local):
    """For benchmarks/life.py: seconds from step 4's `save` to the end of each later call."""
    state, seconds = fresh(), {}
    options = {"mesh": mesh(), "every": 4, "local_directory": Path(local, str(HOST))}
    with module.open_manager(run, state, **options) as manager:
        manager.save(state, step=4)
        start = time.perf_counter()
        for step in (5, 6, 7):
            manager.save(state, step=step)
        seconds["local"] = time.perf_counter() - start
        manager.wait()
        seconds["persistent"] = time.perf_counter() - start
    return seconds


def sharded(seed=1, spec=("replica", "model")):
    table = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
    model = states.Bag(table=nnx.Param(jnp.asarray(table), out_sharding=spec), rngs=nnx.Rngs(seed))
    return {"model": model}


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
        results["preempted"] = {"step": step, "saved": os.listdir(root / "preempted")}

    if HOST == 0:
        shutil.copytree(root / "run", root / "flipped")
        flip_largest_chunk(root / "flipped/1/state/ocdbt.process_1")
    barrier()
    results["flipped"] = outcome(lambda: module.restore(root / "flipped", sharded, mesh=mesh()))
    results["after close"] = sigterm_after_close(root / "closed")
    return results


def save_forever(root, commit_file):
    options = {"keep": 1, "commit_file": commit_file == "True"}
    with module.open_manager(root, lambda: numbered(0), **options) as manager:
        for step in itertools.count(manager.restore_or_init().step + 1):
            manager.save(numbered(step), step=step)
            print(step, flush=True)


def until_preempted(root):
    with module.open_manager(root, lambda: numbered(0), every=10**9) as manager:
        for step in itertools.count(1):
            manager.save(numbered(step), step=step)
            if step == 3:
                print("ready", flush=True)
            if manager.preempted:
                print("saved", step, flush=True)
                return


def ignoring_sigterm(root, in_a_thread):
    def loop():
        with module.open_manager(root, lambda: numbered(0), every=10**9) as manager:
            for step in range(1, 1000):
                manager.save(numbered(step), step=step)
                time.sleep(0.01)
                if step == 3:
                    os.kill(os.getpid(), signal.SIGTERM)

    if in_a_thread == "False":
        return loop()
    thread = threading.Thread(target=loop)
    thread.start()
    return thread.join()


def exit_without_close(root, how):
    manager = module.open_manager(root, lambda: numbered(0, 1 << 22))
    if how != "dropped":
        globals()["kept until exit"] = manager
    manager.save(numbered(1, 1 << 22), step=1)
    if how == "failing":
        manager.wait()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    manager.save(numbered(2, 1 << 22), step=2)


def failed_write(root):
    with module.open_manager(root, lambda: numbered(0), keep=1, every=2) as manager:
        manager.save(numbered(2), step=2)
        manager.wait()
        with file_size_limit(1 << 14):
            manager.save(numbered(4), step=4)
            for _ in range(3000):
                time.sleep(0.01)
                if failure := outcome(lambda: manager.save(None, step=5)):
                    break
        return {
            "error": failure,
            "latest": manager.latest_step(),
            "left": os.listdir(root),
            "saved again": manager.save(numbered(4), step=4),
        }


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
    held = _count_held_bytes()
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


def _count_held_bytes():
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
    results["exact"] = _local_bytes(dict(enumerate(restored))) == _local_bytes(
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
        results[f"{name} is first"] = hosts_of_ours.main.first(lambda own=own: own) == [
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


def lives(run, stop):
    """Each life resumes, and saves one more step."""
    for _ in range(int(stop)):
        with module.open_manager(run, lambda: sharded(9), mesh=mesh(), keep=1) as manager:
            restored = manager.restore_or_init()
            with jax.set_mesh(mesh()):
                expected, state = sharded(restored.step or 9), sharded(restored.step + 1)
            assert fingerprint(restored.state) == fingerprint(expected)
            manager.save(state, step=restored.step + 1)
    return restored.step


def turns_with_orbax(root):
    import orbax.checkpoint as ocp

    def at(seed):
        table = np.random.default_rng(seed).standard_normal((8, 8), np.float32)
        return {"w": jax.device_put(table, jax.NamedSharding(mesh(), jax.P("replica", "model")))}

    old = ocp.CheckpointManagerOptions(step_prefix="checkpoint")
    with ocp.CheckpointManager(root, options=old) as plain:
        items = {"train": ocp.args.StandardSave(at(1)), "meta": ocp.args.JsonSave({"epoch": 1})}
        plain.save(1, args=ocp.args.Composite(**items))
    job = generate("all: Params = Params()", 'items={"train": ""}, step_name="checkpoint_{}"')
    with job.open_manager(root, at(9)) as manager:
        ours = manager.restore_or_init()
        manager.save(at(2), step=2, extras={"meta": {"epoch": ours.extras["meta"]["epoch"] + 1}})
    with ocp.CheckpointManager(root, options=old) as plain:
        items = {"train": ocp.args.StandardRestore(at(9)), "meta": ocp.args.JsonRestore()}
        theirs = plain.restore(plain.latest_step(), args=ocp.args.Composite(**items))
    pairs = [(ours.state, at(1)), (theirs["train"], at(2))]
    return [bool((found["w"] == saved["w"]).all()) for found, saved in pairs], theirs["meta"]


def read_by_orbax(root):
    import orbax.checkpoint as ocp

    with jax.set_mesh(mesh()):
        state = make()
    module.save(root, state, step=1)
    item, expected = Path(root, "1", "state"), states.tree_leaves(module.to_checkpoint(state))
    results = []
    for target in (module.abstract_partition(other, mesh=mesh()), None):
        with ocp.StandardCheckpointer() as checkpointer:
            found = states.tree_leaves(checkpointer.restore(item, target))
        results.append(_local_bytes(found) == _local_bytes(expected))
    return results


def _local_bytes(arrays):
    return {
        path: [states.to_numpy(s.data).tobytes() for s in x.addressable_shards]
        for path, x in arrays.items()
    }


def published_weights(root):
    root, module = Path(root), published.mapped()
    source = published.publish(root / f"in{HOST}", published.tensors(1))
    specs = {4: (None, "replica", None, "model"), 3: ("replica",), 2: (None, "model"), 1: ()}

    def place(x):
        sharding = jax.NamedSharding(mesh(), jax.P(*specs[x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    expected = published.by_hand(published.tensors(1))
    state = module.import_weights(source, jax.tree.map(place, expected)).state
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True)
    exact = all(np.array_equal(s.data, y[s.index]) for x, y in pairs for s in x.addressable_shards)
    module.export_weights(root / "out", state, like=source, max_shard_size=5000)
    same = published.contents(root / "out") == published.contents(source)
    try:
        module.export_weights(root / "out", state)
    except schemagen.UsageError as error:
        return {
            "imported": exact,
            "exported": same,
            "refused": "already holds weights" in str(error),
        }
    return None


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


def interrupted(root, where):
    """Ctrl-C comes a moment after `where` begins, and the script catches it."""
    state, caught = numbered(1, 1 << 24), False
    manager = module.open_manager(root, lambda: numbered(0, 1 << 24))
    timer = threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT))
    try:
        if where == "wait":
            manager.save(state, step=1)
        timer.start()
        manager.wait() if where == "wait" else manager.save(state, step=1)
        time.sleep(10)
    except KeyboardInterrupt:
        caught = True
    manager.wait()
    return {"caught": caught, "saved": os.listdir(root)}


def forked_workers(root):
    with module.open_manager(root, lambda: numbered(0)) as manager:
        manager.save(numbered(1), step=1)
        workers = [
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            for _ in range(8)
        ]
        for worker in workers:
            worker.start()
            worker.terminate()
        for worker in workers:
            worker.join(20)
        return {
            "exit codes": sorted({worker.exitcode for worker in workers}),
            "saved": manager.save(numbered(2), step=2),
            "preempted": manager.preempted,
        }


def killed_before_commit(root, commit_file):
    for kind in (commits.ByRename, commits.ByMarker):
        kind.commit = lambda self, staging: os.kill(os.getpid(), signal.SIGKILL)
    module.save(root, numbered(2, 1 << 24), step=2, commit_file=commit_file == "True")


def small_disk(root):
    """The disk holds two and a half states of 64 MiB."""
    results, folder = [], Path(root, "run")
    for commit_file in (False, True):
        module.save(folder, numbered(1, 1 << 24), step=1)
        assert processes.run_alone("killed_before_commit", folder, commit_file).code == -9
        target = numbered(0, 1 << 24)
        with module.open_manager(folder, target, keep=1, commit_file=commit_file) as manager:
            for step in range(manager.restore_or_init().step + 1, 4):
                manager.save(numbered(step, 1 << 24), step=step)
            states.assert_same(manager.restore().state, numbered(3, 1 << 24))
        results.append(os.listdir(folder))
        shutil.rmtree(folder)
    return results


def _fail_without_close(root):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 12, 1 << 12))
    globals()["kept until exit"] = manager = module.open_manager(root, numbered(0))
    manager.save(numbered(1), step=1)


def careless_child(root):
    child = multiprocessing.get_context("fork").Process(target=_fail_without_close, args=(root,))
    child.start()
    child.join()
    return child.exitcode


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
    results["left"] = sorted(os.listdir(own))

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
        assert hosts_of_ours.main.first(lambda: run(*arguments).code) == 0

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


def older_local_steps(root):
    """Release 0.3 wrote `root`, in `emergency_first_life`. Its steps have no ids."""
    steps, states_by_life = [], []
    for _ in range(2):
        with open_tiers(root) as manager:
            restored = manager.restore_or_init()
            steps.append(restored.number)
            states_by_life.append(fingerprint(restored.state))
            manager.save(restored.state, step=restored.number + 1)
    is_trained = int(restored.state["optimizer"].step[...]) == 6
    return steps, is_trained and states_by_life[0] == states_by_life[1]


def demo_life(root, kill_after):
    """Trains under a mesh, from wherever the run stands."""
    with jax.set_mesh(mesh()), module.open_manager(root, make, every=2) as manager:
        restored = manager.restore_or_init()
        for step in range(restored.step, 8):
            states.train_step(restored.state, step)
            manager.save(restored.state, step=step + 1)
            if step + 1 == int(kill_after):
                barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        module.save(root, restored.state, step=9)
        final = module.restore(root, other).state
    assert snapshot.is_on_accelerator(final["model"].table.get_value())
    return {"from": restored.step, "exact": fingerprint(final) == fingerprint(train(fresh(), 0, 8))}


def replicated_restore(url, leaves):
    return replicated.save_and_restore(url, int(leaves))


def replicated_faults(url):
    return replicated.restore_with_faults(url)


def late_sigterm(root):
    with module.open_manager(root, lambda: numbered(0)) as manager:
        manager.save(numbered(1), step=1)
        signal.raise_signal(signal.SIGTERM)
    time.sleep(10)


def sigterm_after_close(root):
    """JAX's own handler notes the signal, where the default one would end the process."""
    module.open_manager(root, sharded, mesh=mesh()).close()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(1)  # JAX hangs if it shuts down while its hosts are agreeing on the signal.
    barrier()
    return "alive"


def swapped_hosts(root, shape, life):
    """In the second life, each process has the disk that the other one had."""
    grid = mesh(tuple(map(int, shape.split("x"))))
    disk = HOST if life == "first" else 1 - HOST
    options = {"mesh": grid, "every": 100, "local_directory": f"{root}/local{disk}"}
    warnings.simplefilter("error", schemagen.SchemagenWarning)
    with jax.set_mesh(grid):
        expected = make()
    with crashing(module.open_manager(f"{root}/run", other, **options)) as manager:
        restored = manager.restore_or_init()
        if life == "first":
            manager.save(expected, step=3)
    return [restored.number, fingerprint(restored.state) == fingerprint(expected)]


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
    return [errors, sorted(os.listdir(f"{root}/20")), os.listdir(f"{root}/10")]


if __name__ == "__main__":
    faulthandler.dump_traceback_later(
        float(os.environ.get("TEST_HANG", 110))
    )  # Before the timeout.
    try:
        print("RESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # JAX would wait for the other hosts.
