"""Runs that are shared with plain Orbax, and published weights."""

from pathlib import Path

import jax
import numpy as np

import schemagen
from tests.support import published, states
from tests.support.project import generate
from tests.support.scenarios import HOST
from tests.support.scenarios.common import (
    fingerprint,
    local_bytes,
    make,
    mesh,
    module,
    other,
    sharded,
)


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
        results.append(local_bytes(found) == local_bytes(expected))
    return results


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
