"""A target: the shape of the state to restore, where its leaves go, and their initial values."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from flax import nnx
from jax.experimental.layout import Format
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from schemagen.core.errors import SchemagenError, StateError, UsageError, listing, summarize, warn
from schemagen.core.paths import spell
from schemagen.runtime.arrays import gc_pause, placement
from schemagen.runtime.state.flat import Flat, Slot, Values, is_state
from schemagen.runtime.state.survey import Rules, Survey
from schemagen.runtime.state.tracing import Traced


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
        ambient = jax.sharding.get_mesh()
        self.mesh = mesh or default_mesh or (None if ambient.empty else ambient)
        self._imposed = mesh is not None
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
                with self.scope(), gc_pause.paused():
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
        return (
            self
            if self.traced is None
            else Target(self.factory, default_mesh=self.mesh, traceable=False)
        )

    def survey(self, rules: Rules) -> Survey:
        if self._survey is None:
            self._survey = rules.survey(self.flat)
        return self._survey

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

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
        with self.scope():
            return self.traced.placed if self.traced else {}

    def sharding(self, number: int) -> Sharding | None:
        """Where a leaf goes. None means the host, or the default device without a commitment."""
        value = (slot := self.flat.slots[number]).value
        if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
            return None
        own: Sharding | None = value.sharding
        if (placed := self._placed.get(number)) is not None:
            own = placed.sharding
        concrete = isinstance(own, NamedSharding) and isinstance(own.mesh, Mesh)
        if self.mesh is None:
            if isinstance(own, NamedSharding) and not concrete:
                if any(own.spec):
                    raise UsageError(
                        f"{spell(slot.path)} is sharded on an abstract mesh; pass `mesh=`."
                    )
                return None
            return own if concrete or getattr(value, "committed", True) else None
        if (
            isinstance(own, NamedSharding)
            and concrete
            and (own.mesh == self.mesh or not self._imposed)
        ):
            return own
        spec = own.spec if isinstance(own, NamedSharding) else PartitionSpec()
        if (not any(spec) and placed is None) or (not concrete and self.mesh.auto_axes):
            spec = _declared_spec(slot) or spec
        try:
            sharding = NamedSharding(self.mesh, spec)
            if own is not None and own.memory_kind in placement.HOST_MEMORY:
                sharding = sharding.with_memory_kind(own.memory_kind)
            sharding.shard_shape(value.shape)
        except ValueError as error:
            message = f"{spell(slot.path)} does not fit the mesh. {summarize(error)}"
            raise UsageError(message) from None
        return sharding

    def _layout(self, number: int) -> Any:
        """The order of its axes in device memory, unless that is the usual one."""
        value = self.flat.slots[number].value
        is_matrix = isinstance(value, jax.Array) and value.ndim > 1
        own = self._placed.get(number) or (getattr(value, "format", None) if is_matrix else None)
        order = getattr(own and own.layout, "major_to_minor", ())
        return own.layout if own and list(order) != sorted(order) else None

    def initial(self, numbers: Sequence[int]) -> Values:
        """The initial values of those slots, each in its place."""
        slots = self.flat.slots
        if self.traced is not None:
            with self.scope():
                found = self.traced.compute(numbers)
        else:
            found = {number: slots[number].value for number in numbers}
        return {n: placement.place(value, self.sharding(n)) for n, value in found.items()}

    def require_values(self, numbers: Sequence[int]) -> None:
        slots = [] if self.traced else [self.flat.slots[number] for number in numbers]
        absent = [spell(s.path) for s in slots if isinstance(s.value, jax.ShapeDtypeStruct)]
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
            if isinstance(array, jax.Array) and (layout := self._layout(number)) is not None:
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


def _declared_spec(slot: Slot) -> PartitionSpec | None:
    declared = (
        slot.variable.get_metadata("out_sharding", None) if slot.variable is not None else None
    )
    if isinstance(declared, NamedSharding):
        return declared.spec
    if not declared or slot.variable is None:
        return None
    spec = nnx.spmd.get_var_pspec(slot.variable)
    # A factored moment inherits the metadata of a parameter of higher rank.
    return spec if spec is not None and len(spec) <= len(slot.value.shape) else None
