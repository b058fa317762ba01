"""The runtime that generated modules import: `Compiled`, whose methods their functions call.

Users import the public names from `schemagen`, and not from here.

Methods that take a target have two overloads. A type checker can infer the state's type from a
function that builds the state, or from the state itself, but not from the union of the two.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Unpack, cast, overload

import jax
from jax.sharding import Mesh
from typing_extensions import TypeVar

from schemagen import hosts
from schemagen.arrays.placement import transfers_allowed
from schemagen.checkpoint.restore.options import Base, RestoreOptions
from schemagen.checkpoint.restore.restore import Restore, restore_step, restore_tree
from schemagen.checkpoint.restore.results import Restored
from schemagen.checkpoint.save.saver import Saver, SaveRequest
from schemagen.errors import VersionError
from schemagen.history.retention import Best, as_step
from schemagen.plan.edits import Edit
from schemagen.plan.mappings import choose
from schemagen.plan.spec import ABI, OLDEST_ABI, Collection, ExtraSpec, Role, Spec
from schemagen.run.manager import Manager
from schemagen.run.options import ManagerOptions
from schemagen.run.savers import save_step
from schemagen.state import trees
from schemagen.state.extras import require_declared, validate
from schemagen.state.flat import Flat
from schemagen.state.leaves import is_numeric
from schemagen.state.metrics import Metrics
from schemagen.state.parts import Filter, default_roots, merge, partition
from schemagen.state.survey import Rules, Survey
from schemagen.state.target import Target
from schemagen.storage.files import Directory
from schemagen.weights import importing

__all__ = [
    "Base",
    "Collection",
    "Compiled",
    "ExtraSpec",
    "Manager",
    "ManagerOptions",
    "Restored",
    "Role",
    "Spec",
    "require_abi",
]

_Name = TypeVar("_Name", bound=str, default=str)
_Parts = TypeVar("_Parts", default=Any)
_Extras = TypeVar("_Extras", default=Any)
_State = TypeVar("_State")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Compiled(Generic[_Name, _Parts, _Extras]):
    """A schema at run time. A generated module holds one, and exposes its methods as functions.

    Args:
        spec: the schema.
        classes: looks up the Variable types that the schema names, other than Flax's own.
        parts: the generated module's class `Parts`, which has one field for each collection.
    """

    def __init__(
        self,
        spec: Spec,
        classes: Callable[[], Mapping[str, Any]] = dict,
        *,
        parts: Callable[..., Any],
    ) -> None:
        self.rules = Rules(spec, classes)
        self._make_parts: Callable[..., _Parts] = parts

    def document(self, function: _Function) -> _Function:
        """Completes a generated function's docstring from the method of the same name.

        The function's own docstring says what its schema keeps. The method's adds the arguments,
        the result and the errors.
        """
        method = getattr(self, function.__name__)
        if function.__doc__ and method.__doc__:  # `python -OO` drops docstrings.
            _summary, _, details = inspect.cleandoc(method.__doc__).partition("\n\n")
            function.__doc__ = f"{inspect.cleandoc(function.__doc__)}\n\n{details}"
        return function

    def with_note(self, method: _Function, note: str) -> _Function:
        """Returns a method as a function of the generated module, with `note` in its docstring."""

        @functools.wraps(method)
        def function(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        summary, _, details = inspect.cleandoc(method.__doc__ or "").partition("\n\n")
        function.__doc__ = "\n\n".join([summary, inspect.cleandoc(note), details])
        function.__module__ = self._make_parts.__module__
        function.__qualname__ = method.__name__
        return cast(_Function, function)

    def filter(self, collection: _Name) -> Filter:
        """Returns the NNX filter that selects the Variables of one collection."""
        return Filter(self.rules, collection, default_roots(self.rules.spec, collection))

    def partition(self, state: object) -> _Parts:
        """Splits a state into its collections.

        A part holds the leaves of one collection. If the state is a module or a mapping, each part
        is an `nnx.State`. Otherwise it is the state's own tree, with None for the other leaves.

        Args:
            state: any pytree, with NNX objects anywhere in it.

        Returns:
            The parts, which share the state's arrays.

        Raises:
            RoutingError: a leaf belongs to no collection, or to two.
        """
        return self._make_parts(**partition(Flat(state), self.rules))

    def merge(self, parts: _Parts) -> Any:
        """Joins what `partition` has split.

        Args:
            parts: the collections of one state.

        Returns:
            The state, with an `nnx.State` for a mapping at its root and for each module.

        Raises:
            StateError: a leaf is in two parts.
        """
        return merge(vars(parts).values())

    def to_checkpoint(self, state: object) -> Any:
        """Returns the tree that `save` writes, for an Orbax manager of your own.

        Args:
            state: the state to save.

        Returns:
            The on-disk tree, with the values of the saved leaves.

        Raises:
            RoutingError: a leaf belongs to no collection, or to two.
            StateError: a leaf cannot be saved.
        """
        flat = Flat(state)
        survey = self.rules.survey(flat)
        if _is_saved_as_it_is(state, survey):
            return state
        trees.require_concrete(flat.slots, survey.inventory.leaves)
        with transfers_allowed():
            return trees.concrete_tree(flat, survey)

    def abstract_partition(self, target: object, *, mesh: Mesh | None = None) -> Any:
        """Returns the target for an Orbax manager of your own, and allocates nothing.

        Args:
            target: a function that builds the state, or a state.
            mesh: the mesh to shard over.

        Returns:
            The tree of `to_checkpoint`, as `jax.ShapeDtypeStruct`s with their shardings.

        Raises:
            RoutingError: a leaf belongs to no collection, or to two.
            StateError: the function raised, or a leaf cannot be saved.
        """
        opened = Target(target, mesh)
        return trees.abstract_tree(opened, opened.survey(self.rules))

    @overload
    def from_checkpoint(self, tree: object, target: Callable[[], _State]) -> _State: ...
    @overload
    def from_checkpoint(self, tree: object, target: _State) -> _State: ...
    def from_checkpoint(self, tree: object, target: Callable[[], _State] | _State) -> _State:
        """Builds a state from a tree that an Orbax manager of your own has restored.

        Args:
            tree: a tree like that of `to_checkpoint`.
            target: a function that builds the state, or a state.

        Returns:
            The state, with the tree's values.

        Raises:
            MismatchError: the tree does not fit the target.
        """
        return cast(_State, restore_tree(self.rules, tree, target, importing))

    def save(
        self,
        directory: Directory,
        state: object,
        *,
        step: int | None = None,
        extras: _Extras | None = None,
        metrics: Metrics | None = None,
        config: object = None,
        compress: bool | None = None,
        commit_file: bool = False,
    ) -> None:
        """Writes one checkpoint, and returns once it is committed.

        Args:
            directory: the run, which holds one folder for each checkpoint.
            state: the state to save.
            step: the checkpoint's step. The default is the value of the state's Step.
            extras: plain values, data iterators and random generators, by name.
            metrics: numbers or scalar arrays by name, for `schemagen.Best`.
            config: the run's settings, to store with the checkpoint. The default is those of the
                last checkpoint.
            compress: whether to compress the arrays. The default is not to.
            commit_file: commit by a marker file, on a mount that cannot rename.

        Raises:
            StepError: the run has a checkpoint at this step already, or at a later one.
            RoutingError: a leaf belongs to no collection, or to two.
            StateError: a leaf cannot be saved.
            StorageError: the write failed. Earlier checkpoints are unchanged.
        """
        saver = Saver(self.rules)
        number = hosts.main.each(lambda: saver.read_step(state) if step is None else as_step(step))
        given = hosts.main.each(lambda: validate(extras))
        require_declared(self.rules.spec, given)
        request = SaveRequest(state, number, given, metrics)
        with transfers_allowed():
            save_step(saver, directory, request, config, bool(compress), commit_file)

    @overload
    def restore(
        self,
        directory: Directory,
        target: Callable[[], _State],
        *,
        step: int | Best | None = None,
        mesh: Mesh | None = None,
        only: Iterable[_Name] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: _Extras | None = None,
    ) -> Restored[_State, _Extras]: ...
    @overload
    def restore(
        self,
        directory: Directory,
        target: _State,
        *,
        step: int | Best | None = None,
        mesh: Mesh | None = None,
        only: Iterable[_Name] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: _Extras | None = None,
    ) -> Restored[_State, _Extras]: ...
    def restore(
        self,
        directory: Directory,
        target: Callable[[], _State] | _State,
        *,
        step: int | Best | None = None,
        mesh: Mesh | None = None,
        only: Iterable[_Name] | None = None,
        edits: Iterable[Edit] = (),
        base: Directory | Base | None = None,
        extras: _Extras | None = None,
    ) -> Restored[_State, _Extras]:
        """Restores one checkpoint, and changes nothing on disk.

        Args:
            directory: a run, a checkpoint or a bare Orbax tree.
            target: a function that builds the state, or a state. Modules, mappings and
                random generators in a state are updated in place.
            step: a number or a `schemagen.Best`. The default is the latest.
            mesh: the mesh to shard over.
            only: the collections to read. The others keep their initial value.
            edits: how the stored leaves become the target's, after the migrations.
            base: the checkpoint that holds the Frozen leaves.
            extras: iterators and generators to set, and defaults for plain values.

        Returns:
            The state, its step, and a report of every leaf that was not simply loaded.

        Raises:
            CheckpointNotFoundError: there is no such checkpoint.
            MismatchError: the checkpoint does not fit the target. The message suggests edits.
            DamageError: a file is missing, or does not match its checksum.
            StorageError: the storage is out of reach.
        """

        def prepare() -> Restore:
            spec = self.rules.spec
            options = RestoreOptions.parse(spec, only=only, edits=edits, base=base, extras=extras)
            return Restore(self.rules, Target(target, mesh), options, importing)

        return restore_step(directory, step, prepare)

    def open_manager(
        self,
        directory: Directory,
        target: Callable[[], _State] | _State,
        **options: Unpack[ManagerOptions],
    ) -> Manager[_State, _Extras]:
        """Opens a run, to resume it and to save it in the background.

        Args:
            directory: the run, which need not exist yet.
            target: a function that builds the state, or a state.
            mesh: the mesh to shard over.
            config: the run's settings, which each checkpoint stores and each resume compares. It
                is a mapping, dataclass, Pydantic model, Namespace, ConfigDict or OmegaConf.
            may_change: the keys of the config that may differ at any resume, besides those that
                the schema lists.
            every: a step is due if it is a multiple of this, or with "idle" whenever the last save
                is committed. The default is 1, unless `every_seconds` is given.
            every_seconds: a step is also due once this long has passed since the last.
            keep: how many of the latest checkpoints to keep. The default is all, or one if
                `keep_every` or `keep_best` is given.
            keep_every: multiples of this are always due, and never deleted.
            keep_best: the best checkpoints by a metric are never deleted.
            keep_unscored: how many of the newest checkpoints stay until an evaluator in another
                process has added their metric of `keep_best`. The default is 10.
            thin: whether a checkpoint that stays only by `keep_every` or `keep_best` loses its
                OptState. No run can go on from it then.
            local_directory: this host's own disk, for the emergency tier.
            local_every: as `every`, for the checkpoints in `local_directory`.
            compress: whether to compress the arrays. The default is not to.
            commit_file: commit by a marker file, on a mount that cannot rename.
            host_memory: the bytes that a save in flight may hold. What does not fit is
                written before `save` returns. The default is this host's share of a
                quarter of the machine's memory.
            signals: more signals that mean preemption, as SIGTERM does, by name or number.
            on_commit: is called with the `StepInfo` of each checkpoint that is committed to
                `directory`: on host 0, in a later call of the manager, by `close` at the latest.

        Returns:
            The manager. Use it in a `with` block, which waits for the last save.

        Raises:
            UsageError: an argument is invalid.
            RoutingError: a leaf belongs to no collection, or to two.
        """
        with transfers_allowed():
            return Manager(self.rules, directory, target, options, importing)

    @overload
    def import_weights(
        self,
        source: Directory,
        target: Callable[[], _State],
        *,
        mapping: str | None = None,
        mesh: Mesh | None = None,
        adapter: Directory | None = None,
    ) -> Restored[_State]: ...
    @overload
    def import_weights(
        self,
        source: Directory,
        target: _State,
        *,
        mapping: str | None = None,
        mesh: Mesh | None = None,
        adapter: Directory | None = None,
    ) -> Restored[_State]: ...
    def import_weights(
        self,
        source: Directory,
        target: Callable[[], _State] | _State,
        *,
        mapping: str | None = None,
        mesh: Mesh | None = None,
        adapter: Directory | None = None,
    ) -> Restored[_State]:
        """Loads published weights through one of the schema's mappings.

        Args:
            source: a .safetensors file, a folder with one or with an index, or
                `hf://org/name[/sub/folder][@revision]`.
            target: a function that builds the state, or a state.
            mapping: the name of the mapping, if the schema has several.
            mesh: the mesh to shard over.
            adapter: the folder of a PEFT adapter, which fills the leaves of the `Lora` entries.

        Returns:
            The state, in which leaves without a tensor have their initial value.

        Raises:
            CheckpointNotFoundError: there are no such weights.
            MismatchError: a tensor or a leaf is not accounted for, or does not fit. Or the
                adapter has another rank or scale than its `Lora` entry.
            UsageError: the adapter is not a plain LoRA.
            DamageError: a file is truncated or missing.
        """
        if self.rules.spec.mappings or mapping is not None:
            mapping = choose(self.rules.spec.mappings, mapping)
        restore = hosts.main.each(
            lambda: Restore(self.rules, Target(target, mesh), RestoreOptions(), importing)
        )
        # Any mapping but None, even "", marks the source as published weights.
        return restore.warm_start(Base(source, mapping=mapping or "", adapter=adapter)).restored

    def export_weights(
        self,
        directory: Directory,
        state: object,
        *,
        mapping: str | None = None,
        dtype: object = None,
        like: Directory | None = None,
        max_shard_size: int | str = "5GB",
        adapter: bool = False,
        also: Iterable[Directory] = (),
        leave_out: Iterable[str] = (),
    ) -> None:
        """Writes safetensors files through one of the schema's mappings. A failure writes none.

        Args:
            directory: a folder that holds no weights yet.
            state: the state to export. Its LoRA adapters are merged into their kernels.
            mapping: the name of the mapping, if the schema has several. If it has none, the weights
                and the Aux leaves that are not random state are named after their paths, joined by
                dots.
            dtype: the type of every floating tensor. The default is each leaf's own, or float32
                if that would round an adapter's update away. With "source", each tensor gets the
                type that it has in `like`.
            like: published weights whose skipped tensors, config and tokenizer are copied.
            max_shard_size: the size of one file, in bytes or with a unit.
            adapter: write only the adapters, as a folder that PEFT loads. `like` then only
                names the base in its config.
            also: more files or folders of `like` to copy.
            leave_out: the paths of the leaves to leave out. With `like`, those that have a tensor
                are written all the same.

        Raises:
            MismatchError: the mapping does not fit the state, tied leaves differ, or the export
                would lack trained values or disagree with its config. Nothing was written.
            UsageError: the folder holds weights already.
            StorageError: the write failed.
        """
        # Imported here, so that a job that exports nothing starts sooner.
        from schemagen.weights.export.options import ExportOptions
        from schemagen.weights.export.sources import export_state

        options = ExportOptions(dtype, like, max_shard_size, adapter, also, leave_out)
        with transfers_allowed():
            export_state(self.rules, directory, state, mapping, options)


def _is_saved_as_it_is(state: object, survey: Survey) -> bool:
    """Returns whether the state is its own on-disk tree, as a TrainState of only arrays is."""
    if not survey.layout.own_tree:
        return False
    all_saved = all(leaf.role and leaf.role.saved for leaf in survey.inventory.leaves)
    return all_saved and all(is_numeric(leaf) for leaf in jax.tree.leaves(state))


def require_abi(abi: int) -> None:
    """Raises a VersionError if a module was generated for another version of this runtime."""
    if OLDEST_ABI <= abi <= ABI:
        return
    mend = "Run `schemagen build` again." if abi < ABI else "Upgrade schemagen."
    raise VersionError(
        f"This module was generated for ABI {abi}, but this schemagen has ABI {ABI}. {mend}"
    )
