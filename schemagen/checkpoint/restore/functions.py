"""The functions that restore without a manager."""

import functools
from collections.abc import Callable
from typing import Any

from schemagen import hosts
from schemagen.arrays import gc_pause, placement
from schemagen.checkpoint.readers.memory import TreeReader
from schemagen.checkpoint.restore.base import WeightsReader
from schemagen.checkpoint.restore.options import RestoreOptions
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.restore.restore import Restore
from schemagen.checkpoint.restore.results import Restored
from schemagen.errors import StateError
from schemagen.history.retention import Best
from schemagen.history.step_numbers import as_choice
from schemagen.state.survey import Rules
from schemagen.state.target import Target
from schemagen.storage.files import Directory
from schemagen.storage.run import Run


def restore_step(
    directory: Directory, step: int | Best | None, prepare: Callable[[], Restore]
) -> Restored[Any]:
    # Only once there is a step, so that a mistyped path costs no trace.
    restore = functools.cache(lambda: hosts.main.each(prepare))
    run, choice = hosts.main.each(lambda: (Run(directory), as_choice(step)))

    with gc_pause.paused():
        return read_step(run, choice, lambda origin: restore().run(origin).restored)


def restore_tree(rules: Rules, tree: object, target: object, weights: WeightsReader) -> Any:
    reader = TreeReader(tree)
    if not reader.arrays:
        raise StateError("The tree holds no arrays. Pass what your manager restored.")
    # It was restored against `abstract_partition(target, mesh=...)`, so it tells the mesh.
    shardings = [getattr(array, "sharding", None) for array in reader.arrays.values()]
    opened = Target(target, default_mesh=placement.first_mesh(shardings))
    origin = Origin("The tree", reader.manifest, lambda: reader)
    return Restore(rules, opened, RestoreOptions(), weights).run(origin).restored.state
