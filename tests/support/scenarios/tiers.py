"""Runs that keep checkpoints on the hosts' own disks too."""

import contextlib
import os
import shutil
import signal
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from flax import nnx

import schemagen
from schemagen.run.emergency import EmergencyTier
from tests.support.damage import flip_largest_chunk
from tests.support.history import crashing
from tests.support.project import generate, standard
from tests.support.scenarios import HOST
from tests.support.scenarios.common import (
    barrier,
    failing_devices,
    file_size_limit,
    fingerprint,
    fresh,
    held_commits,
    make,
    mesh,
    module,
    open_tiers,
    other,
    outcome,
    sharded,
    train,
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
