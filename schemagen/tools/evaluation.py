"""Functions for an evaluator: `load` reads a checkpoint, and `add_metrics` stores its results.

Neither needs a schema, a model or another host.
"""

from collections.abc import Sequence

from schemagen import hosts
from schemagen.arrays.regions import Array
from schemagen.checkpoint import step_metrics
from schemagen.checkpoint.readers.base import read_whole
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.errors import UsageError, did_you_mean
from schemagen.history.retention import Best, as_choice, as_step
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import Path, covers, format_path, parse_pattern, sort_key
from schemagen.state.metrics import Metrics, capture_metrics, nested_names
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.threads import progress
from schemagen.tools.diff import has_values
from schemagen.tools.labels import labelled_by_run


def load(
    directory: Directory,
    *,
    step: int | Best | None = None,
    under: str | Sequence[str] | None = None,
) -> dict[str, Array]:
    """Reads the arrays of one checkpoint, and checks their checksums.

    Args:
        directory: a run, a checkpoint or a bare Orbax tree.
        step: a number or a `Best`. The default is the latest.
        under: a path prefix, or a list of them. Only those leaves are read.

    Returns:
        A NumPy array for each path. A PRNG key comes as its raw data. A Frozen leaf that is stored
        only as a checksum is left out.

    Raises:
        CheckpointNotFoundError: there is no such checkpoint.
        UsageError: a prefix matches no stored leaf.
        DamageError: a file is missing, or does not match its checksum.

    >>> job.save("runs/loaded", make_state())
    >>> {path: x.shape for path, x in load("runs/loaded", under="model/stem").items()}
    {'model/stem/bias': (8,), 'model/stem/kernel': (4, 8)}
    """

    def read(origin: Origin) -> dict[str, Array]:
        origin = labelled_by_run(origin)
        leaves = _select(origin, under)
        arrays = {}
        with progress(origin.name, sum(leaf.byte_size for leaf in leaves)) as advance:
            for leaf, array in read_whole(origin.name, origin.open(), leaves):
                arrays[format_path(leaf.path)] = array
                advance(leaf.byte_size)
        return arrays

    return read_step(Run(directory), as_choice(step), read, hosts.alone)


def _select(origin: Origin, under: str | Sequence[str] | None) -> list[Leaf]:
    """Returns the stored leaves that have values and lie under a prefix, in path order."""
    stored = sorted(origin.manifest.inventory.leaves, key=lambda leaf: sort_key(leaf.path))
    selected = set()
    for pattern in _patterns(under):
        matched = [leaf for leaf in stored if covers(pattern, leaf.path)]
        readable = [leaf.path for leaf in matched if has_values(leaf)]
        if readable:
            selected.update(readable)
            continue
        problem = f"{origin.name} holds no values under {format_path(pattern)!r}"
        if matched:
            raise UsageError(f"{problem}, which is Frozen")
        prefixes = {format_path(leaf.path[: len(pattern)]) for leaf in stored}
        raise UsageError(problem + (did_you_mean(format_path(pattern), prefixes) or "."))
    return [leaf for leaf in stored if leaf.path in selected]


def _patterns(under: str | Sequence[str] | None) -> list[Path]:
    if under is None:
        return [()]  # The empty prefix covers every leaf.
    if isinstance(under, str):
        return [parse_pattern(under)]
    return [parse_pattern(text) for text in under]


def add_metrics(run: Directory, step: int, metrics: Metrics) -> None:
    """Adds metrics to a checkpoint, from any process. `keep_best` and `Best` then see them.

    Args:
        run: the folder that holds the checkpoints. A trainer may be writing to it.
        step: the checkpoint's step.
        metrics: numbers or scalar arrays by name. Each replaces a metric of the same name.

    Raises:
        CheckpointNotFoundError: there is no such checkpoint.

    >>> job.save("runs/scored", make_state(), step=3)
    >>> add_metrics("runs/scored", 3, {"bleu": 31.5})
    """
    numbers = capture_metrics(metrics)
    step_metrics.add(Run(run).find(as_step(step)), numbers, nested_names(metrics))
