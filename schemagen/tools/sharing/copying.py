"""`copy`, which writes a checkpoint, or some of its collections, to another run."""

from collections.abc import Iterable, Sequence

from schemagen import hosts
from schemagen.checkpoint.restore.origins import Origin, read_step
from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import (
    UsageError,
    did_you_mean,
    listing,
)
from schemagen.history.retention import Best, as_choice
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.paths import format_path
from schemagen.plan.spec import Role
from schemagen.storage.files import Directory
from schemagen.storage.run import Run
from schemagen.tools.sharing.new_checkpoints import (
    frozen_values,
    new_checkpoint,
    stored_values,
    valueless,
)
from schemagen.tools.sharing.streaming import write_checkpoint


def copy(
    source: Directory,
    out: Directory,
    *,
    step: int | Best | None = None,
    only: Iterable[str] | None = None,
    base: Directory | None = None,
    with_config: bool = False,
    compress: bool = False,
    commit_file: bool = False,
) -> StepInfo:
    """Copies one checkpoint to another run, and checks every checksum on the way.

    The values of its Frozen leaves are written in, so the copy stands alone. Another writer's
    checkpoint gains checksums.

    Args:
        source: a run, a checkpoint or a bare Orbax tree.
        out: the run that gets the copy, at the same step.
        step: a number or a `Best`. The default is the latest.
        only: the collections to copy, each by its name or by its role, such as "aux".
        base: the checkpoint or published weights with the Frozen values that the run lacks.
        with_config: keep the texts of the config readable. By default each becomes a digest.
        compress: compress the new checkpoint's arrays with Zstd.
        commit_file: commit by a marker file, on a mount that cannot rename.

    Returns:
        The new checkpoint.

    Raises:
        DamageError: a file is missing, or does not match its checksum. Nothing was written.
        MismatchError: `base` has other values than the checkpoint was trained on.
        UsageError: another writer's state holds strings, which a copy would lack.
        StepError: `out` has that step already, or a later one.

    >>> job.save("runs/whole", make_state(), step=7)
    >>> copy("runs/whole", "runs/slim", only=["params"]).step
    7
    """
    run, wanted = Run(out, commit_file), _parse_only(only)

    def write(origin: Origin) -> StepInfo:
        leaves = _select(origin, wanted)
        _require_only_arrays(origin, leaves)
        frozen = frozen_values(origin, leaves, base)
        lacking = [leaf for leaf in valueless(leaves) if leaf.path not in frozen]
        _require_values(origin, [leaf for leaf in lacking if _is_named(leaf, wanted)])
        new = new_checkpoint(origin, leaves, stored_values(origin, leaves) | frozen)
        return write_checkpoint(new, run, compress=compress, with_config=with_config)

    return read_step(Run(source), as_choice(step), write, hosts.alone)


def _parse_only(only: Iterable[str] | None) -> frozenset[str] | None:
    if only is None:
        return None
    wanted = frozenset([only] if isinstance(only, str) else only)
    if not wanted:
        raise UsageError("`only` is empty, so nothing would be copied.")
    return wanted


def _names_of(leaf: Leaf) -> set[str]:
    """Returns the names by which `only` can select a leaf: its collection and its role.

    Another writer's leaf has neither, and is selected by the first key of its path.
    """
    if leaf.role is None:
        return {leaf.path[0]}
    return {leaf.collection, leaf.role.name.lower()}


def _is_named(leaf: Leaf, wanted: frozenset[str] | None) -> bool:
    """Returns whether `only` names a leaf. `wanted` is None without `only`, which means all."""
    return wanted is None or not wanted.isdisjoint(_names_of(leaf))


def _select(origin: Origin, wanted: frozenset[str] | None) -> list[Leaf]:
    """Returns the leaves that `wanted` names, and the Frozen ones too if it names any Params."""
    leaves = list(origin.manifest.without_plain_items().leaves)
    if wanted is None:
        return leaves
    known = set().union(*map(_names_of, leaves))
    # Another writer's checkpoint has no schema, and so no roles to select by.
    roles = {role.name.lower() for role in Role} if origin.manifest.inventory.schema else set()
    for name in sorted(wanted - known - roles):
        hint = did_you_mean(name, known) or f"; choose from {', '.join(sorted(known))}"
        raise UsageError(f"{origin.name} has no collection {name!r}{hint}")
    collections = {leaf.collection for leaf in leaves}
    # If a name is both a collection and a role, it selects only the collection.
    by_role = wanted - collections
    chosen = [leaf for leaf in leaves if leaf.collection in wanted or _is_named(leaf, by_role)]
    if not any(leaf.role is Role.PARAMS for leaf in chosen):
        return chosen
    paths = {leaf.path for leaf in chosen}  # Weights are of no use without their Frozen base.
    return [leaf for leaf in leaves if leaf.path in paths or leaf.role is Role.FROZEN]


def _require_only_arrays(origin: Origin, leaves: Sequence[Leaf]) -> None:
    texts = [format_path(leaf.path) for leaf in leaves if leaf.dtype == dtypes.OPAQUE]
    if texts:
        raise UsageError(
            f"A copy of {origin.name} would lack these leaves, which are no arrays. Name the other "
            f"keys in `only`, or restore it with a `Drop` of these and save that:{listing(texts)}",
            texts,
        )


def _require_values(origin: Origin, lacking: Sequence[Leaf]) -> None:
    if lacking:
        paths = [format_path(leaf.path) for leaf in lacking]
        raise UsageError(
            f"The run does not hold the Frozen values of {origin.name}. Pass the checkpoint that "
            f"has them as the base.{origin.manifest.history.frozen.hint()} To go on from the "
            f"checkpoint in a new run, pass `fork_from=` to `restore_or_init`.{listing(paths, 8)}",
            paths,
        )
