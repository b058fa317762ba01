"""A state of three small leaves, and a schema for each choice of those that are Frozen."""

import contextlib
import json

import numpy as np

from schemagen import Base
from tests.support.project import generate

LEAVES = ("a", "b", "c")
UNTRAINED = {"a": 101, "b": 102, "c": 103}


def job(*frozen, has_optimizer=False):
    roles = {name: "Frozen" if name in frozen else "Params" for name in LEAVES}
    roles |= {"mu": "OptState"} if has_optimizer else {}
    return generate("\n".join(f'{n}: {role} = {role}(under="{n}")' for n, role in roles.items()))


def save_borrowing(module, folder, saved, base, **options):
    """A step that has only the checksums of its Frozen leaves."""
    with module.open_manager(folder, saved) as manager:
        manager.restore_or_init(base=Base(base, borrow=True))
        manager.save(saved, **options)


def values(seed):
    return np.random.default_rng(seed).standard_normal(512, np.float32)


def state(**seeds):
    """Each leaf has the values of its seed."""
    return {name: values(seed) for name, seed in (UNTRAINED | seeds).items()}


def assert_holds(actual, **seeds):
    differing = [name for name, x in state(**seeds).items() if not np.array_equal(actual[name], x)]
    assert differing == [], seeds


def lineage_of(step):
    metadata = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    return metadata["custom_metadata"]["schemagen"]["notes"]["lineage"]


@contextlib.contextmanager
def crashing(manager):
    """The job ends in an error, so its last step may lie on the local disks alone."""
    with contextlib.suppress(InterruptedError), manager:
        yield manager
        raise InterruptedError
