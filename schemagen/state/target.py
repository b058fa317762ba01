"""The target of a restore, which gives the state's shapes, placement and initial values."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from schemagen.arrays import placement
from schemagen.errors import SchemagenError, StateError, UsageError, listing, summarize, warn
from schemagen.interpreter import gc_paused
from schemagen.plan.inventory import Inventory
from schemagen.plan.paths import Path, format_path
from schemagen.state.flat import Flat, Slot, Values, is_state
from schemagen.state.survey import Rules, Survey
from schemagen.state.tracing import Traced


class Target:
    """The state to restore into, given as a factory that builds it or as the state itself.

    Attributes:
        flat: the flattened state. Its arrays are abstract if the factory was traced.
        mesh: the mesh that was passed, or else the default or the ambient one.
        factory: the function that builds the state, or None if a state was given.
        traced: the factory's trace, or None if it was not traced.
    """

    flat: Flat

    def __init__(
        self,
        given: Any,
        mesh: Mesh | None = None,
        *,
        default_mesh: Mesh | None = None,
        traceable: bool = True,
    ) -> None:
        """Flattens a state, or traces a factory. One that cannot be traced is called.

        Every array moves to `mesh`. If that is None, an array with no mesh takes `default_mesh`.
        """
        if mesh is not None and not isinstance(mesh, Mesh):
            raise UsageError(f"`mesh` must be a jax.sharding.Mesh, not a {type(mesh).__name__}.")
        self.mesh = mesh or default_mesh or _ambient_mesh()
        self._is_mesh_imposed = mesh is not None
        self.factory: Callable[[], Any] | None = None
        self.traced: Traced | None = None
        self._survey: Survey | None = None
        if is_state(given) or not callable(given):
            self.flat = Flat(given)
            return
        self.factory = _require_no_arguments(given)
        obstacle = None
        if traceable:
            try:
                with self.scope(), gc_paused():
                    self.traced = Traced(given, self.mesh)
                self.flat = self.traced.flat
                return
            except SchemagenError:
                raise
            except Exception as error:
                obstacle = error
        self.flat = Flat(self._call())
        if obstacle is not None:
            warn(
                "The target function cannot be traced, so it was called, which initialises every "
                f"leaf and takes more memory. {summarize(obstacle)}"
            )

    def called(self) -> "Target":
        """Returns this target with real values, by calling its factory if that was only traced."""
        if self.traced is None:  # It was given as a state, or its factory has been called.
            return self
        return self._again(traceable=False)

    def rebuilt(self) -> "Target":
        """Returns the target that the factory gives when it runs once more."""
        return self._again(traceable=self.traced is not None)

    def _again(self, *, traceable: bool) -> "Target":
        imposed = self.mesh if self._is_mesh_imposed else None
        return Target(self.factory, imposed, default_mesh=self.mesh, traceable=traceable)

    def survey(self, rules: Rules) -> Survey:
        """Applies a schema to the target. Later calls return the first result."""
        if self._survey is None:
            self._survey = rules.survey(self.flat)
        return self._survey

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Sets the block up to run the factory's ops, with the target's mesh as the ambient one."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(placement.transfers_allowed())
            if self.mesh is not None:
                stack.enter_context(jax.set_mesh(self.mesh))
            yield

    def _call(self) -> Any:
        assert self.factory is not None
        try:
            with self.scope():
                return self.factory()
        except Exception as error:
            hint = "" if self.mesh else " If it declares shardings, pass `mesh=`."
            raise StateError(f"The target function raised {summarize(error)}.{hint}") from error

    @functools.cached_property
    def _placed(self) -> dict[int, Format]:
        """The placement of each array that the factory places, by slot number."""
        if self.traced is None:
            return {}
        with self.scope():
            return self.traced.placed

    def sharding(self, number: int) -> Sharding | None:
        """Returns the sharding that a slot's array is restored with.

        None means that the value stays on the host, or goes uncommitted to the default device.
        """
        slot = self.flat.slots[number]
        if not isinstance(slot.value, jax.Array | jax.ShapeDtypeStruct):
            return None
        own: Sharding | None = slot.value.sharding
        placed = self._placed.get(number)
        if placed is not None:
            own = placed.sharding
        if self.mesh is None:
            return _without_mesh(slot, own)

        # An array stays on its own mesh, unless the caller passed another. Otherwise it takes its
        # spec to `self.mesh`: P("data") on 8 devices becomes P("data") on 4.
        own_mesh = _concrete_mesh(own)
        if own_mesh is not None and (own_mesh == self.mesh or not self._is_mesh_imposed):
            return own
        spec = PartitionSpec()
        if isinstance(own, NamedSharding):
            spec = own.spec
        is_unplaced = placed is None and not any(spec.partitions)
        is_left_to_compiler = own_mesh is None and bool(self.mesh.auto_axes)
        if is_unplaced or is_left_to_compiler:
            spec = _declared_spec(slot) or spec
        return _on_mesh(slot, self.mesh, spec, own)

    def place(self, values: Values) -> Values:
        """Returns `values`, each moved to the sharding of its slot."""
        placed = {}
        for number, value in values.items():
            placed[number] = placement.place(value, self.sharding(number))
        return placed

    def _layout(self, number: int) -> Any:
        """Returns the layout of a slot's array in device memory, or None if it is row-major."""
        value = self.flat.slots[number].value
        own = self._placed.get(number)
        if own is None and isinstance(value, jax.Array | jax.ShapeDtypeStruct) and value.ndim > 1:
            own = getattr(value, "format", None)
        if own is None:
            return None
        order = list(getattr(own.layout, "major_to_minor", ()))
        if order == sorted(order):
            return None
        return own.layout

    def initial(self, numbers: Sequence[int]) -> Values:
        """Returns the initial values of the given slots, each with its sharding."""
        if self.traced is None:
            values = {number: self.flat.slots[number].value for number in numbers}
        else:
            with self.scope():
                values = self.traced.compute(numbers)
        return self.place(values)

    def require_values(self, numbers: Sequence[int]) -> None:
        """Raises if any of the given slots is abstract, with no trace to compute its value from."""
        if self.traced is not None:
            return
        absent = []
        for number in numbers:
            slot = self.flat.slots[number]
            if isinstance(slot.value, jax.ShapeDtypeStruct):
                absent.append(format_path(slot.path))
        if absent:
            raise StateError(
                "These leaves need their initial value, which an abstract target does not have. "
                f"Pass a function that builds the state as the target.{listing(absent)}",
                absent,
            )

    def finish(self, found: Values) -> Any:
        """Builds the restored state from a value for every slot."""
        ordered = [found[number] for number in range(len(self.flat.slots))]
        for number, array in enumerate(ordered):
            if not isinstance(array, jax.Array):
                continue
            layout = self._layout(number)
            if layout is not None:
                ordered[number] = jax.device_put(array, Format(layout, array.sharding))
        return self.flat.rebuild(ordered, in_place=self.traced is None)


def _require_no_arguments(factory: Callable[..., Any]) -> Callable[[], Any]:
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        name = getattr(factory, "__name__", "make_state")
        raise StateError(
            f"The target function is called with no arguments, and {name} is {error}. Give it "
            f"them in a function of your own, such as `lambda: {name}(config)`."
        ) from None
    except ValueError:  # It has no signature to check.
        pass
    return factory


def _ambient_mesh() -> Mesh | None:
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        return None
    return mesh


def _concrete_mesh(sharding: Sharding | None) -> Mesh | None:
    """Returns a sharding's mesh if that has devices, which an abstract mesh does not."""
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return sharding.mesh
    return None


def _without_mesh(slot: Slot, own: Sharding | None) -> Sharding | None:
    """Returns an array's sharding in a target with no mesh: it stays where it is committed."""
    if _concrete_mesh(own) is not None:
        return own
    if isinstance(own, NamedSharding):
        if any(own.spec.partitions):
            raise UsageError(
                f"{format_path(slot.path)} is sharded on an abstract mesh; pass `mesh=`."
            )
        return None
    if getattr(slot.value, "committed", True):
        return own
    return None


def _on_mesh(slot: Slot, mesh: Mesh, spec: PartitionSpec, own: Sharding | None) -> Sharding:
    """Returns the sharding for `spec` on `mesh`, in host memory if the array's `own` one is."""
    try:
        sharding = NamedSharding(mesh, spec)
        if own is not None and own.memory_kind in placement.HOST_MEMORY:
            sharding = sharding.with_memory_kind(own.memory_kind)
        sharding.shard_shape(slot.value.shape)
    except ValueError as error:
        raise UsageError(
            f"{format_path(slot.path)} does not fit the mesh. {summarize(error)}"
        ) from None
    return sharding


def _declared_spec(slot: Slot) -> PartitionSpec | None:
    """Returns the partition spec in the metadata of the slot's Variable, if it has one."""
    variable = slot.variable
    if variable is None:
        return None
    declared = variable.get_metadata("out_sharding", None)
    if isinstance(declared, NamedSharding):
        return declared.spec
    if not declared:
        return None
    from flax import nnx

    spec = nnx.spmd.get_var_pspec(variable)
    # A factored optimizer moment inherits its parameter's spec, which has too many axes for it.
    if spec is None or len(spec) > len(slot.value.shape):
        return None
    return spec


class KeptTarget:
    """The target that a manager keeps for later restores, such as a rollback."""

    def __init__(self, given: object, mesh: Mesh | None, opened: Target) -> None:
        self.is_a_state = opened.factory is None
        # A factory's trace is kept for the first restore. A state is not, as it may change by then.
        self._unused = None if self.is_a_state else opened
        self._mesh, self._default_mesh = mesh, opened.mesh
        self._get: Callable[[], object] = lambda: given
        self._is_released = False

    def open(self) -> Target:
        """Returns a `Target` for one restore. Only the first reuses the factory's earlier trace."""
        unused, self._unused = self._unused, None
        return unused or Target(self._get(), self._mesh, default_mesh=self._default_mesh)

    def release(self, inventory: Inventory, current: object, but: Set[Path] = frozenset()) -> None:
        """Drops the target's saved arrays once training has moved on to another state, `current`.

        They still serve as initial values for as long as something else keeps them alive. The
        arrays at the paths in `but` are not dropped. Without this, a loop that does
        `state = train_step(state)` would hold the first state in memory for the whole run.
        """
        self._unused = None
        if not self.is_a_state or self._is_released or current is self._get():
            return
        self._is_released = True
        flat = Flat(self._get())
        if flat.tree.graph_positions:  # Modules change in place, so no old arrays are left.
            return
        if len(flat.slots) != len(inventory.leaves):  # It has been changed since it was given.
            return
        values = [slot.value for slot in flat.slots]
        references = {}
        for number, (leaf, value) in enumerate(zip(inventory.leaves, values, strict=True)):
            if leaf.is_written and leaf.path not in but and isinstance(value, jax.Array):
                references[number] = weakref.ref(value)
                values[number] = _abstract(value)
        self._get = _Refilled(Flat(flat.rebuild(values, in_place=False)), references)


class _Refilled:
    """A function that rebuilds a released state, with those of its arrays that are still alive."""

    def __init__(self, abstract: Flat, references: dict[int, Any]) -> None:
        self._abstract = abstract
        self._references = references

    def __call__(self) -> object:
        values = [slot.value for slot in self._abstract.slots]
        for number, reference in self._references.items():
            array = reference()
            if array is not None and not array.is_deleted():
                values[number] = array
        return self._abstract.rebuild(values, in_place=False)


def _abstract(array: jax.Array) -> jax.ShapeDtypeStruct:
    place = getattr(array, "format", array.sharding) if array.committed else None
    weak_type = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=place, weak_type=weak_type)
