"""A target, which gives the shape, the placement and the initial values of a state to restore."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence, Set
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
    """A function that builds a state, or a state itself."""

    flat: Flat

    def __init__(
        self,
        given: Any,
        mesh: Mesh | None = None,
        *,
        default_mesh: Mesh | None = None,
        traceable: bool = True,
    ) -> None:
        """Every array moves to `mesh`. Without it, one that has no mesh takes the default."""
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
        """This target with real values, as its function builds them."""
        if self.traced is None:
            return self
        return Target(self.factory, default_mesh=self.mesh, traceable=False)

    def rebuilt(self) -> "Target":
        """Returns the target that its function gives when it runs once more."""
        return Target(self.factory, default_mesh=self.mesh, traceable=self.traced is not None)

    def survey(self, rules: Rules) -> Survey:
        if self._survey is None:
            self._survey = rules.survey(self.flat)
        return self._survey

    def scope(self) -> contextlib.AbstractContextManager[object]:
        if self.mesh is None:
            return contextlib.nullcontext()
        return jax.set_mesh(self.mesh)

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
        """Where the factory puts each slot's array, if it says."""
        if self.traced is None:
            return {}
        with self.scope():
            return self.traced.placed

    def sharding(self, number: int) -> Sharding | None:
        """Where a leaf goes. None means the host, or the default device without a commitment."""
        slot = self.flat.slots[number]
        if not isinstance(slot.value, jax.Array | jax.ShapeDtypeStruct):
            return None
        own: Sharding | None = slot.value.sharding
        placed = self._placed.get(number)
        if placed is not None:
            own = placed.sharding
        if self.mesh is None:
            return _without_mesh(slot, own)

        own_mesh = _concrete_mesh(own)
        if own_mesh is not None and (own_mesh == self.mesh or not self._is_mesh_imposed):
            return own
        spec = PartitionSpec()
        if isinstance(own, NamedSharding):
            spec = own.spec
        is_unplaced = placed is None and not any(spec)
        is_left_to_compiler = own_mesh is None and bool(self.mesh.auto_axes)
        if is_unplaced or is_left_to_compiler:
            spec = _declared_spec(slot) or spec
        return _on_mesh(slot, self.mesh, spec, own)

    def place(self, values: Values) -> Values:
        """Moves each slot's value to where that slot goes."""
        placed = {}
        for number, value in values.items():
            placed[number] = placement.place(value, self.sharding(number))
        return placed

    def _layout(self, number: int) -> Any:
        """The order of its axes in device memory, unless that is the usual one."""
        value = self.flat.slots[number].value
        own = self._placed.get(number)
        if own is None and isinstance(value, jax.Array) and value.ndim > 1:
            own = getattr(value, "format", None)
        if own is None:
            return None
        order = list(getattr(own.layout, "major_to_minor", ()))
        if order == sorted(order):
            return None
        return own.layout

    def initial(self, numbers: Sequence[int]) -> Values:
        """The initial values of those slots, each in its place."""
        if self.traced is None:
            values = {number: self.flat.slots[number].value for number in numbers}
        else:
            with self.scope():
                values = self.traced.compute(numbers)
        return self.place(values)

    def require_values(self, numbers: Sequence[int]) -> None:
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
        """The restored state, from a value for every slot."""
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
    """The sharding's mesh, if that has devices. An abstract mesh has only names and sizes."""
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        return sharding.mesh
    return None


def _without_mesh(slot: Slot, own: Sharding | None) -> Sharding | None:
    """In a target that has no mesh, an array stays where it is committed."""
    if _concrete_mesh(own) is not None:
        return own
    if isinstance(own, NamedSharding):
        if any(own.spec):
            raise UsageError(
                f"{format_path(slot.path)} is sharded on an abstract mesh; pass `mesh=`."
            )
        return None
    if getattr(slot.value, "committed", True):
        return own
    return None


def _on_mesh(slot: Slot, mesh: Mesh, spec: PartitionSpec, own: Sharding | None) -> Sharding:
    """An array that its `own` sharding keeps in host memory stays there."""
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
    """How the metadata of the slot's Variable shards it."""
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
    # A factored moment inherits the metadata of a parameter of higher rank.
    if spec is None or len(spec) > len(slot.value.shape):
        return None
    return spec


class KeptTarget:
    def __init__(self, given: object, mesh: Mesh | None, opened: Target) -> None:
        self.is_a_state = opened.factory is None
        # A trace is worth keeping for the restore to come. A state may change until then.
        self._unused = None if self.is_a_state else opened
        self._mesh, self._default_mesh = mesh, opened.mesh
        self._get: Callable[[], object] = lambda: given
        self._is_released = False

    def open(self) -> Target:
        unused, self._unused = self._unused, None
        return unused or Target(self._get(), self._mesh, default_mesh=self._default_mesh)

    def release(self, inventory: Inventory, current: object, but: Set[Path] = frozenset()) -> None:
        """Lets go of the target's saved arrays once training has gone on with another state.

        They still serve as initial values for as long as somebody else keeps them.
        """
        self._unused = None
        if not self.is_a_state or self._is_released or current is self._get():
            return
        self._is_released = True
        flat = Flat(self._get())
        if flat.kind.objects:  # Modules are changed in place, so there is only one state.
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
    sharding = array.sharding if array.committed else None
    weak_type = getattr(array, "weak_type", False)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=weak_type)
