"""The planner, which compares what is stored with what is wanted before any array is read."""

import enum
import json
import operator
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from schemagen.errors import did_you_mean
from schemagen.fields import Json
from schemagen.plan import dtypes, layouts, metadata
from schemagen.plan.comparison import ABSENT, Change, are_equal, display
from schemagen.plan.edits import Add, Edit
from schemagen.plan.inventory import Inventory, Leaf
from schemagen.plan.masking import Secrets, salt_for
from schemagen.plan.migrate import Source, explain_idle, leaves_in, migrate
from schemagen.plan.paths import (
    CONFIG,
    EXTRAS,
    Path,
    any_covers,
    covers,
    format_in_section,
    section_of,
)
from schemagen.plan.spec import Role, Spec

_MAX_EXPLAINED_EDITS = 20


class Fault(enum.Enum):
    """A kind of problem in a plan. Its value is the heading in an error message."""

    EDIT = "Edits that cannot be applied"
    AMBIGUOUS = "Can be read in two ways"
    RESHAPED = "Different shape"
    RETYPED = "Different dtype"
    ADDED = "In the target, but not in the checkpoint"
    REMOVED = "In the checkpoint, but not in the target"
    UNSAVED = "In the checkpoint, but no longer saved"
    KEY_CHANGED = "Another value in the config"
    KEY_REMOVED = "No longer in the config"
    EXTRA_ADDED = "An iterator that the checkpoint lacks"
    EXTRA_REMOVED = "An extra that would be left behind"
    EXTRA_RETYPED = "Another kind of extra"
    CLASS_CHANGED = "An optimizer state of another class"
    REORDERED = "A pytree with its children in another order"
    INITIAL_CHANGED = "Another initial value"


CONFIG_FAULTS = (Fault.KEY_CHANGED, Fault.KEY_REMOVED)
STRUCTURE_FAULTS = (Fault.CLASS_CHANGED, Fault.REORDERED)
EXTRA_FAULTS = (Fault.EXTRA_ADDED, Fault.EXTRA_REMOVED, Fault.EXTRA_RETYPED)
METADATA_FAULTS = (*CONFIG_FAULTS, *STRUCTURE_FAULTS, *EXTRA_FAULTS)


class Problem(NamedTuple):
    """One reason why a checkpoint does not fit the target."""

    fault: Fault
    path: Path | None  # None if it concerns no single leaf, as with an edit that matches nothing.
    detail: str

    def __str__(self) -> str:
        if self.path is None:
            return self.detail
        return f"{format_in_section(self.path)}: {self.detail}"


class Load(NamedTuple):
    """One wanted leaf, with the stored leaves that it is read from."""

    wanted: Leaf
    source: Source
    cast: bool = False  # Whether a Cast allows the conversion to lose precision.
    resized: bool = False

    @property
    def is_truncated(self) -> bool:
        """Whether a Resize cuts off stored values."""
        if not self.resized or 0 in self.source.shape:
            return False
        return any(map(operator.gt, self.source.shape, self.wanted.shape))

    @property
    def is_migrated(self) -> bool:
        """Whether an edit moves, restacks or resizes the leaf."""
        return self.resized or bool(self.source.parts) or self.source.leaf.path != self.wanted.path


@dataclass(frozen=True)
class Request:
    """The planner's input: the stored leaves, the wanted ones, and the caller's options."""

    spec: Spec
    stored: Inventory
    wanted: Inventory
    edits: tuple[Edit, ...] = ()
    only: Set[str] | None = None  # The collections to read, or None for all.
    # The only leaves wanted from a base, which may hold more. None unless `stored` is a base.
    only_leaves: Set[Path] | None = None
    unread: Set[Path] = frozenset()  # These keep their initial value, whatever is stored.
    has_base: bool = False  # Then no Frozen leaf is initialised: not by an Add, nor outside `only`.
    repeated: Set[Edit] = frozenset()  # `edits` that were applied before, and may match nothing.
    accept: tuple[Path, ...] = ()  # The config keys, settings and classes that may differ once.
    may_change: tuple[Path, ...] = ()  # The config keys that are never compared.
    secrets: Secrets = field(default_factory=Secrets)  # What a problem must not show of the config.
    # `resolve` fills in the fields below. The migrations run before `edits`. They need not match,
    # since the checkpoint may hold a model of another size than they were written for.
    migrations: tuple[Edit, ...] = ()
    lacks_aux: bool = False  # Whether it is from a MaxText too old to save `nnx_aux`.
    is_guess: bool = False  # Whether the checkpoint does not say which migrations it needs.

    @property
    def all_edits(self) -> tuple[Edit, ...]:
        """The migrations and the caller's edits, in the order in which they run."""
        return self.migrations + self.edits

    def asks_for(self, leaf: Leaf) -> bool:
        """Returns whether `only`, `only_leaves` and `unread` all allow a wanted leaf to be read."""
        is_in_only_leaves = self.only_leaves is None or leaf.path in self.only_leaves
        is_in_only = self.only is None or leaf.collection in self.only
        return is_in_only_leaves and is_in_only and leaf.path not in self.unread


@dataclass(frozen=True)
class Plan:
    """The source of each wanted leaf's value, or the problems that prevent a restore.

    Only the function `plan` fills its lists.
    """

    request: Request
    sources: dict[
        Path, Source
    ]  # The stored leaves of each section, at their paths after the edits.
    accept: tuple[Path, ...] = ()  # The patterns that `accept=` and the Accept edits cover.
    accepted_keys: list[Path] = field(default_factory=list)  # Those of the config that differ.
    loads: list[Load] = field(default_factory=list)
    # Leaves whose values lie in a holder or a base, each with the stored leaf whose checksum they
    # must match, if there is one.
    frozen: dict[Path, Source | None] = field(default_factory=dict)
    initialized: list[Path] = field(default_factory=list)
    # Leaves that another writer's checkpoint lacks, or has in excess, without that being an error.
    allowed_absent: list[Path] = field(default_factory=list)
    allowed_unread: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # The edits of `request.migrations` that matched nothing, by their position.
    idle: dict[int, Edit] = field(default_factory=dict)

    @property
    def ignored(self) -> list[Path]:
        """The paths of the stored leaves that the restore does not use."""
        read = {source.leaf.path for source in self.frozen.values() if source}
        for load in self.loads:
            read.update(leaf.path for leaf in load.source.stored())
        return [leaf.path for leaf in self.request.stored.leaves if leaf.path not in read]

    @property
    def migrated(self) -> list[Path]:
        """The paths of the wanted leaves that an edit moves, restacks or resizes."""
        return [load.wanted.path for load in self.loads if load.is_migrated]

    @property
    def cast(self) -> list[Path]:
        """The paths of the wanted leaves that are converted to another dtype."""
        paths = [load.wanted.path for load in self.loads if load.cast]
        if not self.frozen:
            return paths
        wanted = {leaf.path: leaf.dtype for leaf in self.request.wanted.leaves}
        for path, source in self.frozen.items():
            if source is not None and source.leaf.dtype != wanted[path]:
                paths.append(path)
        return paths

    @property
    def stored_config(self) -> Json | None:
        """The stored config after the edits, or None unless both sides have a config."""
        if None in (self.request.stored.metadata.config, self.request.wanted.metadata.config):
            return None
        return metadata.config_of(self.stored_in(CONFIG))

    @property
    def stored_config_names(self) -> dict[Path, str]:
        """The stored classes and JAX flags of the config, by their paths after the edits."""
        return metadata.moved_names(self.request.stored.metadata.names, self.request.all_edits)

    def stored_in(self, section: Path) -> dict[Path, Leaf]:
        """Returns the stored leaves of one section, by their paths after the edits."""
        return {path: x.leaf for path, x in self.sources.items() if path[:1] == section}

    def paths_with(self, *faults: Fault) -> list[Path]:
        """Returns the path of each problem that has one of these faults."""
        paths = []
        for problem in self.problems:
            if problem.fault in faults and problem.path is not None:
                paths.append(problem.path)
        return paths


def plan(request: Request) -> Plan:
    """Applies the request's edits, and pairs each wanted leaf with a stored one.

    It raises nothing for a leaf that does not fit, and lists it in `problems` instead.
    """
    wanted, edits = request.wanted.persistent(), request.all_edits
    migrated = migrate(request.stored, wanted, edits, request.spec)
    result = Plan(request, migrated.sources, metadata.accepted_paths(request.accept, edits))

    refused = []
    for number in migrated.idle:
        if number >= len(request.migrations) and edits[number] in request.repeated:
            continue
        if number >= len(request.migrations) or _disproves_guess(edits[number], request):
            refused.append(edits[number])
        else:
            result.idle[number] = edits[number]
    for text in explain_idle_edits(request, refused) + migrated.errors:
        result.problems.append(Problem(Fault.EDIT, None, text))

    for leaf in wanted.leaves:
        if request.asks_for(leaf) or _was_trained_on(result, leaf):
            _plan_wanted(result, leaf, leaf.path in migrated.added)
        else:
            _leave_unloaded(result, leaf)

    targets = {leaf.path: leaf for leaf in request.wanted.leaves}
    for path, source in migrated.sources.items():
        target = targets.get(path)
        is_unwanted = target is None or target.role is Role.EPHEMERAL
        if is_unwanted and not section_of(path):
            _plan_unwanted(result, path, source, target)

    _plan_config(result)
    _plan_extras(result, migrated.added.keys())
    _plan_containers(result)
    return result


def _disproves_guess(idle: Edit, request: Request) -> bool:
    """Returns whether an edit that matched nothing shows that a guessed migration is wrong.

    It does if the checkpoint has what the edit would make, and so is later than the migration.
    """
    if not request.is_guess:
        return False
    old, made = idle.patterns()
    is_whole = request.only is None and request.only_leaves is None
    if isinstance(idle, Add) and is_whole:  # A partial restore may omit the Add's collection.
        made = old
    if made is None:
        return False
    return any(covers(made, leaf.path) for leaf in request.stored.leaves)


def explain_idle_edits(request: Request, idle: Sequence[Edit]) -> list[str]:
    """Returns a line of explanation for each edit that matched nothing."""
    lines = []
    for edit in idle[:_MAX_EXPLAINED_EDITS]:
        section = section_of(edit.patterns().old)
        stored = leaves_in(section, request.stored) or ()
        wanted = leaves_in(section, request.wanted.persistent()) or ()
        lines.append(explain_idle(edit, (x.path for x in stored), (x.path for x in wanted)))
    return lines + [f"{edit} matches nothing" for edit in idle[_MAX_EXPLAINED_EDITS:]]


def _was_trained_on(result: Plan, leaf: Leaf) -> bool:
    """Returns whether a leaf was and still is Frozen, so that it is needed despite `only`.

    The rest of a checkpoint is of no use without the Frozen values that it was trained with.
    """
    source = result.sources.get(leaf.path)
    is_still_frozen = source is not None and source.leaf.role is leaf.role is Role.FROZEN
    return is_still_frozen and result.request.only_leaves is None


def _leave_unloaded(result: Plan, leaf: Leaf) -> None:
    if leaf.role is Role.FROZEN and result.request.has_base:
        source = result.sources.get(leaf.path)
        result.frozen[leaf.path] = source if source and not source.parts else None
    else:
        result.initialized.append(leaf.path)


def _plan_wanted(result: Plan, leaf: Leaf, added: bool) -> None:
    request = result.request
    source = result.sources.get(leaf.path)
    if source is None:
        _plan_absent(result, leaf, added)
        return
    has_values = not (source.leaf.is_checksum_only and request.stored.guarantees.chosen_by_schema)
    is_base = request.only_leaves is not None
    if is_base and 0 in source.shape:  # There are no values to lack.
        has_values = True
    if not has_values and added and (is_base or leaf.role is not Role.FROZEN):
        _leave_unloaded(result, leaf)
    elif not has_values and is_base:
        detail = "it was Frozen, so only its checksum is stored"
        result.problems.append(Problem(Fault.ADDED, leaf.path, detail))
    else:
        _plan_present(result, leaf, source, has_values)


def _plan_absent(result: Plan, leaf: Leaf, added: bool) -> None:
    stored = result.request.stored
    is_plain_tree = not stored.guarantees.chosen_by_schema
    if added:
        _leave_unloaded(result, leaf)
    elif 0 in leaf.shape and _is_stored_whole(stored):  # Orbax cannot have stored it.
        result.loads.append(Load(leaf, Source(leaf._replace(disk=None), leaf.shape)))
    elif is_plain_tree and leaf.role is Role.FROZEN and result.request.only_leaves is None:
        result.frozen[leaf.path] = None
    elif (is_plain_tree and _may_be_lacking(leaf, result.request)) or _may_differ(stored, leaf):
        result.initialized.append(leaf.path)
        result.allowed_absent.append(leaf.path)
    else:
        result.problems.append(Problem(Fault.ADDED, leaf.path, leaf.form))


def _may_be_lacking(leaf: Leaf, request: Request) -> bool:
    """Returns whether another writer's checkpoint is allowed to lack this leaf."""
    is_random = leaf.is_random or leaf.is_raw_key
    return leaf.role is Role.AUX and (is_random or request.lacks_aux)


def _plan_present(result: Plan, leaf: Leaf, source: Source, has_values: bool) -> None:
    is_loose = not result.request.stored.guarantees.exact_dtypes
    dtype = source.leaf.dtype
    same_bits = is_loose and (source.shape, dtype) == dtypes.raw_form(leaf.shape, leaf.dtype)
    any_step = is_loose and leaf.role is Role.STEP and dtypes.is_integer(dtype)
    same_type = same_bits or any_step or dtypes.interchangeable(dtype, leaf.dtype)
    # A base may be converted without a Cast where the run's checksum will prove the result.
    may_cast = leaf.dtype in source.casts or leaf.checksum is not None
    cast = not same_type and may_cast and not dtypes.is_key(dtype)
    reshaped = source.shape != leaf.shape and not same_bits
    resized = reshaped and source.resizable and has_values and len(source.shape) == len(leaf.shape)

    if reshaped and not resized:
        result.problems.append(_other_shape(leaf, source, has_values))
    elif not (same_type or cast):
        result.problems.append(Problem(Fault.RETYPED, leaf.path, _both_forms(leaf, source)))
    elif has_values:
        result.loads.append(Load(leaf, source, cast, resized))
        _compare_initial_values(result, source.leaf, leaf)
    elif source.parts:
        detail = "the checksum of a Frozen leaf cannot be restacked; Drop and Add it"
        result.problems.append(Problem(Fault.EDIT, leaf.path, detail))
    else:  # Whether it is still Frozen or not, its values lie elsewhere.
        result.frozen[leaf.path] = source


def _compare_initial_values(result: Plan, stored: Leaf, wanted: Leaf) -> None:
    """Compares what two locks say that the factory gives a scalar, such as an injected rate.

    A job's inventory has no such values. `restore/settings.py` compares them once they are read,
    and so also knows whether training has changed them.
    """
    if stored.value is None or wanted.value is None or any_covers(result.accept, wanted.path):
        return
    old, new = json.loads(stored.value), json.loads(wanted.value)
    if not are_equal(old, new):
        result.problems.append(_changed(Fault.INITIAL_CHANGED, Change(wanted.path, old, new)))


def _changed(fault: Fault, change: Change) -> Problem:
    return Problem(fault, change.key, f"{display(change.old)} there, {display(change.new)} now")


def _both_forms(leaf: Leaf, source: Source) -> str:
    return f"stored {dtypes.describe(source.shape, source.leaf.dtype)}, wanted {leaf.form}"


def _other_shape(leaf: Leaf, source: Source, has_values: bool) -> Problem:
    detail = _both_forms(leaf, source)
    if dtypes.is_key(source.leaf.dtype) != dtypes.is_key(leaf.dtype):
        return Problem(Fault.RETYPED, leaf.path, detail)
    if source.resizable:
        detail += "; Resize keeps the number of axes" if has_values else "; it is Frozen"
    return Problem(Fault.RESHAPED, leaf.path, detail)


def _is_stored_whole(stored: Inventory) -> bool:
    """Returns whether the checkpoint was written without a schema choosing which leaves to save."""
    return not stored.guarantees.chosen_by_schema or layouts.named(stored.layout).passes_through


def _may_differ(stored: Inventory, wanted: Leaf) -> bool:
    """Returns whether the writer may have skipped this leaf, or saved it though it is Ephemeral.

    Only release 0.1 did either: see `Guarantees.small_leaves`.
    """
    is_small = wanted.dtype in dtypes.PYTHON_SCALARS or wanted.role in (Role.AUX, Role.EPHEMERAL)
    return is_small and not stored.guarantees.small_leaves


def _plan_unwanted(result: Plan, path: Path, source: Source, ephemeral: Leaf | None) -> None:
    """Plans for a stored leaf that the target has as `ephemeral`, or lacks if that is None."""
    request = result.request
    if request.only_leaves is not None or not _is_requested(request, path, source.leaf, ephemeral):
        return
    is_plain_tree = not request.stored.guarantees.chosen_by_schema
    if is_plain_tree and ephemeral is not None and ephemeral.setting:
        _plan_present(result, ephemeral, source, has_values=True)  # A resume compares it.
    elif is_plain_tree and source.leaf.spare:
        result.allowed_unread.append(path)
    elif ephemeral is None:
        detail = dtypes.describe(source.shape, source.leaf.dtype)
        result.problems.append(Problem(Fault.REMOVED, path, detail))
    elif _is_stored_whole(request.stored) or _may_differ(request.stored, ephemeral):
        result.allowed_unread.append(path)
    elif ephemeral.is_dropped:
        result.problems.append(Problem(Fault.UNSAVED, path, "it now belongs to no collection"))
    else:
        detail = f"it now belongs to the Ephemeral collection {ephemeral.collection!r}"
        result.problems.append(Problem(Fault.UNSAVED, path, detail))


def _is_requested(request: Request, path: Path, leaf: Leaf, ephemeral: Leaf | None) -> bool:
    """Returns whether `only` asks for the collection that a stored leaf would belong to."""
    if request.only is None:
        return True
    if ephemeral and not request.stored.guarantees.chosen_by_schema:
        return False
    if request.unread and leaf.is_random:
        return False
    collections = request.spec.collections
    if path == leaf.path and any(c.name == leaf.collection for c in collections):
        return leaf.collection in request.only
    # Params and Frozen count alike here, since weights that were trained may be Frozen now.
    weights = (Role.PARAMS, Role.FROZEN)
    roles = weights if leaf.role in weights else (leaf.role,)
    for collection in collections:
        has_role = leaf.role is None or collection.role in roles
        is_under = any(covers(prefix, path) for prefix in collection.prefixes)
        if collection.name in request.only and has_role and is_under:
            return True
    return False


def _plan_config(result: Plan) -> None:
    """Refuses each guarded key of the config that has changed or is gone, unless it is accepted."""
    request = result.request
    try:
        stored = result.stored_config
    except ValueError as error:
        result.problems.append(Problem(Fault.EDIT, None, str(error)))
        return
    changes = metadata.config_changes(stored, result.stored_config_names, request.wanted.metadata)
    salt = salt_for(stored) if changes else ""
    for path, old, new in changes:
        key = path[1:]
        if any_covers(request.may_change, key):
            continue
        if any_covers(result.accept, path):
            result.accepted_keys.append(path)
            continue
        # A key within a list is no leaf, so no edit can move or drop it.
        is_removed = new is ABSENT and path in result.sources
        fault = Fault.KEY_REMOVED if is_removed else Fault.KEY_CHANGED
        shown = request.secrets.conceal(new, salt, key)
        result.problems.append(_changed(fault, Change(path, old, shown)))


def _plan_extras(result: Plan, added: Set[Path]) -> None:
    """Pairs the extras. A plain value that the checkpoint lacks keeps its default."""
    request = result.request
    if request.stored.metadata.extras is None or request.wanted.metadata.extras is None:
        return
    unpaired = result.stored_in(EXTRAS)
    for leaf in request.wanted.metadata.extras:
        stored = unpaired.pop(leaf.path, None)
        is_iterator = leaf.type == metadata.ITERATOR
        if stored is None:
            if is_iterator and leaf.path not in added:
                others = [path[-1] for path in result.stored_in(EXTRAS)]
                detail = "it is not stored" + did_you_mean(leaf.path[-1], others)
                result.problems.append(Problem(Fault.EXTRA_ADDED, leaf.path, detail))
        elif stored.type != leaf.type and (is_iterator or not stored.spare):
            detail = f"stored {stored.type}, wanted {leaf.type}"
            result.problems.append(Problem(Fault.EXTRA_RETYPED, leaf.path, detail))
    for path, stored in unpaired.items():
        if not stored.spare:
            result.problems.append(Problem(Fault.EXTRA_REMOVED, path, f"a stored {stored.type}"))


def _plan_containers(result: Plan) -> None:
    """Refuses leaves that fit, but lie in an optimizer state of another class or in another order.

    An edit that moves or replaces them all settles that, as an Accept does.
    """
    request = result.request
    stored, wanted = request.stored.metadata, request.wanted.metadata
    classes = metadata.class_changes(stored, wanted)
    children = list(metadata.moved_children(stored, wanted))
    if not classes and not children:
        return
    read = [leaf for leaf in request.wanted.persistent().leaves if request.asks_for(leaf)]
    is_own_tree = layouts.named(request.wanted.layout).own_tree
    unmoved = metadata.unmoved_containers(result.sources, read, is_own_tree=is_own_tree)
    problems = [_changed(Fault.CLASS_CHANGED, x) for x in classes if x.key in unmoved]
    reordered = {path for path, _, position in children if (*path, str(position)) in unmoved}
    for path in sorted(reordered):
        change = Change(path, stored.orders[path], wanted.orders[path])
        problems.append(_changed(Fault.REORDERED, change))
    result.problems.extend(x for x in problems if not any_covers(result.accept, x.path or ()))
