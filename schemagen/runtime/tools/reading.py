"""Reads a run without a schema or a model. It writes nothing, and needs no other host."""

import math
import time
from collections.abc import Iterator, Sequence

from schemagen.core import dtypes
from schemagen.core.errors import UsageError, did_you_mean
from schemagen.core.inventory import Leaf
from schemagen.core.paths import covers, parse_pattern, sort_key, spell
from schemagen.core.retention import Best
from schemagen.core.spec import Role
from schemagen.runtime import hosts
from schemagen.runtime.arrays.progress import progress
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.restore.origins import Origin, read_step
from schemagen.runtime.state.steps import as_choice, as_step
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.readers.base import read_whole
from schemagen.runtime.store.run import Run
from schemagen.runtime.store.steps import StepInfo, list_steps

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


def steps(directory: Directory) -> list[StepInfo]:
    """Lists the committed steps of a run.

    Args:
        directory: the run. One that does not exist yet has no steps.

    Returns:
        The steps in order, each with its `step`, `path`, `time`, `nbytes` and `metrics`.

    Raises:
        StorageError: the storage is out of reach.

    >>> job.save("runs/listed", make_state(), step=7, metrics={"loss": 0.5})
    >>> [(info.step, info.metrics) for info in steps("runs/listed")]
    [(7, {'loss': 0.5})]
    """
    return list_steps(Run(directory))


def follow(
    directory: Directory, *, after: int | None = None, timeout: float | None = None
) -> Iterator[int]:
    """Waits for the steps of a run as they are committed, as an evaluator does.

    Args:
        directory: the run, which need not exist yet.
        after: the last step that was dealt with. The default is to begin with the first.
        timeout: end when no step has come for this many seconds. The default is never.

    Yields:
        Each committed step's number once, in order.

    Raises:
        StorageError: the storage is out of reach.

    >>> job.save("runs/followed", make_state(), step=7)
    >>> list(follow("runs/followed", timeout=0))
    [7]
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise UsageError(f"`timeout` is a number of seconds, not {timeout!r}.")
    lowest = 0 if after is None else as_step(after) + 1
    return _follow(Run(directory), lowest, math.inf if timeout is None else timeout)


def _follow(run: Run, lowest: int, timeout: float) -> Iterator[int]:
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
    while True:
        is_last_look, entries = time.monotonic() >= deadline, run.entries()
        new = [found for found in run.scan(entries, lowest) if found.is_committed]
        for found in reversed(new):
            # The step before may have taken its reader so long that this one is gone.
            if run.commits.status(found.place, entries[found.place.name]) is found.status:
                yield found.number
            lowest, deadline, pause = found.number + 1, time.monotonic() + timeout, _FIRST_PAUSE
        if not new:
            if is_last_look:
                return
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            pause = min(2 * pause, _LONGEST_PAUSE)


def load(
    directory: Directory,
    *,
    step: int | Best | None = None,
    under: str | Sequence[str] | None = None,
) -> dict[str, Array]:
    """Reads the arrays of one step, and checks their checksums.

    Args:
        directory: a run, a step or a bare Orbax tree.
        step: a number or a `Best`. The default is the latest.
        under: a path prefix, or a list of them. Only those leaves are read.

    Returns:
        A NumPy array for each path. A key is its data, and a Frozen leaf has no values to return.

    Raises:
        CheckpointNotFoundError: there is no such step.
        UsageError: a prefix matches no stored leaf.
        DamageError: a file is missing, or does not match its checksum.

    >>> job.save("runs/loaded", make_state())
    >>> {path: x.shape for path, x in load("runs/loaded", under="model/stem").items()}
    {'model/stem/bias': (8,), 'model/stem/kernel': (4, 8)}
    """

    def read(origin: Origin) -> dict[str, Array]:
        leaves = _select(origin, [under] if isinstance(under, str) else under)
        with progress(origin.name, sum(leaf.byte_size for leaf in leaves)) as advance:
            arrays = {}
            for leaf, array in read_whole(origin.name, origin.open(), leaves):
                arrays[spell(leaf.path)] = array
                advance(leaf.byte_size)
        return arrays

    return read_step(Run(directory), as_choice(step), read, hosts.alone)


def has_values(leaf: Leaf) -> bool:
    return leaf.role is not Role.FROZEN and leaf.dtype != dtypes.OPAQUE


def _select(origin: Origin, under: Sequence[str] | None) -> list[Leaf]:
    stored = sorted(origin.manifest.inventory.leaves, key=lambda leaf: sort_key(leaf.path))
    patterns = [()] if under is None else [parse_pattern(text) for text in under]
    for pattern in patterns:
        matched = [leaf for leaf in stored if covers(pattern, leaf.path)]
        if not any(map(has_values, matched)):
            near = {spell(leaf.path[: len(pattern)]) for leaf in stored}
            hint = ", which is Frozen" if matched else did_you_mean(spell(pattern), near)
            raise UsageError(f"{origin.name} holds no values under {spell(pattern)!r}{hint or '.'}")
    return [x for x in stored if has_values(x) and any(covers(p, x.path) for p in patterns)]
