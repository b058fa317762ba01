"""Orbax as a program without schemagen uses it."""

import jax
import orbax.checkpoint as ocp
from etils import epath


def save(directory, step, **items):
    with ocp.CheckpointManager(directory) as manager:
        arguments = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}
        assert manager.save(step, args=ocp.args.Composite(**arguments))


def restore(directory, step, **targets):
    with ocp.CheckpointManager(directory) as manager:
        arguments = {name: ocp.args.StandardRestore(tree) for name, tree in targets.items()}
        return manager.restore(step, args=ocp.args.Composite(**arguments))


def save_tree(directory, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory, tree)


def read_tree(directory):
    return ocp.PyTreeCheckpointer().restore(directory)


def structure(directory):
    """Each array's key path, in which a list differs from a dict, with its shape and dtype."""
    tree = ocp.PyTreeCheckpointHandler().metadata(epath.Path(directory)).tree
    flat = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None)
    return {keys: x and (tuple(x.shape), str(x.dtype)) for keys, x in flat}
