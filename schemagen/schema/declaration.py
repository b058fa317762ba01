"""The classes that declare a training state: `Schema`, its `Options`, the roles and `Extra`."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypedDict, Unpack, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, StrictInt, ValidationError
from typing_extensions import TypeVar

from schemagen.errors import SchemaError, did_you_mean
from schemagen.plan.edits import Edit
from schemagen.plan.mappings import Entry
from schemagen.plan.paths import (
    count_wildcards,
    format_path,
    parse_pattern,
    parse_patterns,
    starts_with,
)
from schemagen.plan.spec import LayoutName, Role, canonical_name, class_name
from schemagen.schema.locks import VARIANT_NAME

_ITEM = re.compile(r"[^\W_][\w.-]*")
_STEP_NAME = re.compile(r"([\w-]*[_-]|ckpt|checkpoint|step|)\{(:(0[0-9]{1,2})?d)?\}")
_FACTORY = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")

# The names that a generated module defines, and those that its classes need.
_RESERVED = frozenset(
    "CollectionName Parts abstract_partition filters from_checkpoint merge nnx open_manager "  # noqa: SIM905
    "partition restore runtime save self to_checkpoint".split()
)


class FieldError(SchemaError):
    """One field of a schema is invalid. `field` is its name, by which `lint` finds its line."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class _Settings(TypedDict, total=False):
    """The keyword arguments of `Options`, for type checkers."""

    layout: LayoutName
    factory: str | Mapping[str, str] | None
    config: str | None
    version: int
    migrations: Mapping[int, Sequence[Edit]]
    ignore: Sequence[str]
    may_change: Sequence[str]
    secrets: Sequence[str]
    not_secret: Sequence[str]
    may_drift: Sequence[str]
    items: Mapping[str, str]
    beside: Sequence[str]
    pure_dicts: bool
    step_name: str
    counts_from: Literal[0, 1]
    mappings: Mapping[str, Sequence[object]]  # What a type checker makes of a mixed list.


class Options(BaseModel):
    """The options of a schema. A subclass of a schema overrides those that it sets.

    Args:
        layout: the tree that is written: "native", "maxtext" or "linen".
        items: in place of a layout, the path of the subtree that each Orbax item holds. A key may
            reach inside an item, as "params/params" does.
        beside: paths within an item's subtree that are saved in the item `nnx_aux` instead.
        pure_dicts: whether the items hold NNX's pure dicts, and not `nnx.State`s.
        step_name: how a checkpoint's folder is named, such as "checkpoint_{:06d}".
        counts_from: the step of the first update. With 0, `until(9)` yields 0 to 8.
        factory: "module:function"; takes no arguments and returns the state. `lock` traces it.
            A state that comes in several sizes has a mapping from their names to factories.
        config: "module:name" of a class or a function that gives the default config without
            arguments. `lock` records its keys and defaults.
        version: the schema's version, which each checkpoint records.
        migrations: for each version, the edits that lead to it from the one before.
        ignore: names of the `lint` and `breaking` rules that do not apply to this schema.
        may_change: keys of the run's config that may differ at a resume, such as "eval/every".
        secrets: more keys of the config that are never stored, printed or compared.
        not_secret: keys of the config that only look like secrets, and are guarded as usual.
        may_drift: paths of replicated leaves whose copies may differ. The first copy is saved.
        mappings: by name, lists of entries that pair published tensors with leaves.

    Raises:
        SchemaError: an option is unknown or invalid.

    >>> from schemagen import Rename
    >>> Options(version=2, migrations={2: [Rename("model/mlp", "model/ffn")]}).version
    2
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    layout: LayoutName = "native"
    factory: str | Mapping[str, str] | None = None
    config: str | None = None
    version: StrictInt = Field(default=1, ge=1)
    migrations: Mapping[StrictInt, Sequence[InstanceOf[Edit]]] = Field(default_factory=dict)
    ignore: Sequence[str] = ()
    may_change: Sequence[str] = ()
    secrets: Sequence[str] = ()
    not_secret: Sequence[str] = ()
    may_drift: Sequence[str] = ()
    items: Mapping[str, str] = Field(default_factory=dict)
    beside: Sequence[str] = ()
    pure_dicts: bool = False
    step_name: str = "{}"
    counts_from: Literal[0, 1] = 1
    mappings: Mapping[str, Sequence[Any]] = Field(default_factory=dict)

    def __init__(self, **settings: Unpack[_Settings]) -> None:
        for name in settings:
            if name not in Options.model_fields:
                hint = did_you_mean(name, Options.model_fields)
                raise SchemaError(f"Options has no {name!r}{hint}")
        _check_layout(settings.get("layout", "native"))
        _check_factories(settings.get("factory"))
        _check_config(settings.get("config"))
        with _as_schema_error("Options"):
            super().__init__(**settings)
        parse_patterns([*self.may_change, *self.secrets, *self.not_secret, *self.may_drift])
        parse_patterns(self.beside)
        _check_items(self.items, self.layout)
        _check_step_name(self.step_name)
        for name, entries in self.mappings.items():
            _check_entries(name, entries)


@dataclass(frozen=True, init=False)
class Selection:
    """The base of the roles: the leaves of one collection.

    Args:
        *types: Variable types, as `"nnx.Param"`, `"my.module.Counter"` or the class itself.
            Subclasses match; none means any leaf.
        under: a path prefix or a list of them, in which `*` stands for one segment;
            none means the root.
    """

    role: ClassVar[Role]
    types: tuple[str, ...]
    under: tuple[str, ...]
    of: str | None  # The module that an OptState trains. None if it names none, or for other roles.
    warm_start: bool = True

    def __init__(self, *types: str | type, under: str | Sequence[str] | None = None) -> None:
        self._select(types, under)

    def _select(self, types: Sequence[object], under: object, of: str | None = None) -> None:
        prefixes = _prefixes(under)
        # The class is frozen, so its fields cannot be assigned in the usual way.
        object.__setattr__(self, "types", tuple(map(_type_name, types)))
        object.__setattr__(self, "under", tuple(map(_normal_path, prefixes)))
        object.__setattr__(self, "of", None if of is None else _normal_path(of))


class Params(Selection):
    """Selects weights, which are saved, and required on restore.

    Args:
        *types: Variable types, such as `"nnx.Param"`. None means any leaf.
        under: a path prefix, or a list of them. None means the root.

    Raises:
        SchemaError: a type or a path is invalid.

    >>> Params("nnx.Param", under="model").under
    ('model',)
    """

    role = Role.PARAMS


class OptState(Selection):
    """Selects an optimizer's state, which is saved, and required on restore.

    Args:
        *types: Variable types, such as `"nnx.Param"`. None means any leaf.
        under: a path prefix, or a list of them. None means the root.
        of: the path of the module that the optimizer trains. Edits need this only to tell apart
            modules whose leaves have the same names and shapes.

    Raises:
        SchemaError: a type or a path is invalid.

    >>> OptState(under="critic_opt", of="critic").of
    'critic'
    """

    role = Role.OPT_STATE

    def __init__(
        self, *types: str | type, under: str | Sequence[str] | None = None, of: str | None = None
    ) -> None:
        self._select(types, under, of)


class Step(Selection):
    """Selects the one integer that counts steps, which is saved and names the step's folder.

    In an ensemble it may be an array whose counts agree.

    Args:
        *types: Variable types, such as `"nnx.Param"`. None means any leaf.
        under: a path prefix, or a list of them. None means the root.

    Raises:
        SchemaError: a type or a path is invalid.

    >>> Step(under="optimizer/step").under
    ('optimizer/step',)
    """

    role = Role.STEP


class Aux(Selection):
    """Selects other state that is saved, such as RNG streams and batch statistics.

    Args:
        *types: Variable types, such as `"nnx.Param"`. None means any leaf.
        under: a path prefix, or a list of them. None means the root.
        warm_start: whether `init_from=` loads these leaves. Random keys are never loaded.

    Raises:
        SchemaError: a type or a path is invalid.

    >>> Aux(under=["normalizer", "key"]).under
    ('normalizer', 'key')
    """

    role = Role.AUX

    def __init__(
        self, *types: str | type, under: str | Sequence[str] | None = None, warm_start: bool = True
    ) -> None:
        if not isinstance(warm_start, bool):
            raise SchemaError(f"`warm_start` is True or False, not {warm_start!r}")
        self._select(types, under)
        object.__setattr__(self, "warm_start", warm_start)


class Ephemeral(Selection):
    """Selects caches and buffers, which are never saved and restore to their initial value.

    Args:
        *types: Variable types, such as `"nnx.Param"`. None means any leaf.
        under: a path prefix, or a list of them. None means the root.

    Raises:
        SchemaError: a type or a path is invalid.

    >>> Ephemeral("nnx.Cache", under="model").types
    ('nnx.Cache',)
    """

    role = Role.EPHEMERAL


class Frozen(Selection):
    """Selects weights that never change, such as a LoRA base, and are written once at most.

    Args:
        *types: Variable types, such as `"nnx.Param"`. None means any leaf.
        under: a path prefix, or a list of them. None means the root.

    Raises:
        SchemaError: a type or a path is invalid.

    >>> Frozen(under="teacher").under
    ('teacher',)
    """

    role = Role.FROZEN


_T = TypeVar("_T", default=Any)
NO_DEFAULT: Any = object()


@dataclass(frozen=True, kw_only=True)
class Extra(Generic[_T]):
    """Declares an extra: something that each checkpoint stores beside the state.

    Once a schema declares one, its runs take no extra that it does not declare. The type in
    `Extra[int]` goes into the generated module, for a type checker.

    Args:
        default: the value in a new run, or if a checkpoint lacks it. Leave it out for an iterator,
            a random generator or an object with files, which every start must then pass.

    >>> class Progress(Schema):
    ...     params: Params = Params(under="model")
    ...     epoch: Extra[int] = Extra(default=0)
    ...     data: Extra = Extra()
    """

    default: _T = NO_DEFAULT


class Schema(BaseModel):
    """A training state, with one field for each collection and each extra.

    A field has a role or `Extra` as its type and as its value, and `options` holds its `Options`.
    `schemagen build` compiles the class to a module that saves and restores such a state.

    Raises:
        SchemaError: when the class is defined, if a field is invalid.

    >>> class Pretrain(Schema):
    ...     params: Params = Params("nnx.Param", under="model")
    ...     opt_state: OptState = OptState(under="optimizer/opt_state")
    ...     step: Step = Step(under="optimizer/step")
    ...     nnx_aux: Aux = Aux(under="model")
    """

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    options: ClassVar[Options] = Options.model_construct()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Check the names before Pydantic collects the fields, as its warning is less helpful.
        super().__init_subclass__(**kwargs)
        for name, value in vars(cls).items():
            if isinstance(value, Selection | Extra):
                _check_field_name(name)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls.options = _inherited_options(cls)
        steps = []
        for name, field in cls.model_fields.items():
            _check_field(name, field.annotation, field.default)
            if isinstance(field.default, Step):
                steps.append(name)
        if len(steps) > 1:
            raise SchemaError(
                f"{' and '.join(steps)} are each a Step, but only one can name the checkpoint. "
                "Make the others OptState or Aux"
            )


def _check_layout(layout: object) -> None:
    layouts = get_args(LayoutName)
    if layout not in layouts:
        hint = did_you_mean(str(layout), layouts) or f"; choose from {', '.join(layouts)}"
        raise SchemaError(f"unknown layout {layout!r}{hint}")


def _check_items(items: Mapping[str, str], layout: str) -> None:
    if items and layout != "native":
        raise SchemaError("`items` is a layout, so leave `layout` out")
    places, roots = parse_patterns(items), parse_patterns(items.values())
    for name, place, root in zip(items, places, roots, strict=True):
        # Orbax has its own "metrics".
        if not (place and _ITEM.fullmatch(place[0])) or place[0] == "metrics":
            raise SchemaError(f"{name!r} cannot name an item")
        if count_wildcards(place + root):
            raise SchemaError(f"the item {name} holds one subtree, so its path has no `*`")
        if roots.count(root) > 1:
            raise SchemaError(f"two items hold {format_path(root)!r}; give one a narrower path")
        if sum(starts_with(place, other) for other in places) > 1:
            raise SchemaError(f"the key {name!r} of `items` lies within another key; keep one")


def _check_config(config: object) -> None:
    if config is not None and not (isinstance(config, str) and _FACTORY.fullmatch(config)):
        raise SchemaError(
            'config names a class or a function as "module:name", such as "train:Config", and not '
            f"{config!r}"
        )


def _check_step_name(step_name: str) -> None:
    if not _STEP_NAME.fullmatch(step_name):
        raise SchemaError(
            f'`step_name` ends in the number, as "step_{{}}" and "checkpoint_{{:06d}}" do, and '
            f"{step_name!r} does not"
        )


def _check_factories(given: object) -> None:
    if given is None:
        return
    if not isinstance(given, Mapping):
        _check_factory(given)
        return
    if not given:
        raise SchemaError('factory names no variant; write {"small": "module:function"} or None')
    for name, factory in given.items():
        if not (isinstance(name, str) and VARIANT_NAME.fullmatch(name)):
            raise SchemaError(
                f"a variant's name is a word of up to 64 letters, digits, `_`, `.` and `-`, "
                f"not {name!r}"
            )
        _check_factory(factory)


def _check_factory(factory: object) -> None:
    if not (isinstance(factory, str) and _FACTORY.fullmatch(factory)):
        raise SchemaError(f'factory must read "module:function", not {factory!r}')


def _check_entries(mapping: str, entries: Sequence[object]) -> None:
    for entry in entries:
        if not isinstance(entry, Entry):
            raise SchemaError(
                f"mapping {mapping!r} is a list of Tensor, Skip, Lora, Pad, Convert, Add and Cast, "
                f"not {entry!r}"
            )


def _prefixes(under: object) -> Sequence[object]:
    if under is None:
        return []
    if not isinstance(under, list | tuple):
        return [under]
    if not under:
        raise SchemaError("`under` is an empty list; leave it out to select from the root")
    return under


def _normal_path(text: object) -> str:
    return format_path(parse_pattern(text))


def _inherited_options(schema: type[Schema]) -> Options:
    """Merges the options of a schema and its bases. The nearest class that sets one wins."""
    settings: dict[str, Any] = {}
    for base in reversed(schema.__mro__):
        own = vars(base).get("options", Schema.options)
        if not isinstance(own, Options):
            raise SchemaError(f"`options` must be an Options(...), not {own!r}")
        for name in own.model_fields_set:
            settings[name] = getattr(own, name)
    return Options(**settings)


def _check_field(name: str, annotation: object, value: object) -> None:
    if name == "options":
        raise FieldError(name, "`options` takes no annotation: write `options = Options(...)`")
    _check_field_name(name)
    declared = get_origin(annotation) or annotation
    if not isinstance(value, Selection | Extra):
        wanted, example = "a role", f'{name}: Aux = Aux(under="model")'
        if declared is Extra:
            wanted, example = "an Extra", f"{name}: Extra[int] = Extra(default=0)"
        raise FieldError(name, f"the field {name!r} needs {wanted} as its value, as in `{example}`")
    if not (isinstance(declared, type) and isinstance(value, declared)):
        role = type(value).__name__
        raise FieldError(
            name,
            f"the field {name!r} is annotated {_as_written(annotation)}, but its value is "
            f"{role}(...); did you mean {role!r}?",
        )


def _as_written(annotation: object) -> str:
    if hasattr(annotation, "__forward_arg__"):  # A name that could not be resolved.
        return str(annotation.__forward_arg__)
    return str(getattr(annotation, "__name__", annotation))


def _check_field_name(name: str) -> None:
    if keyword.iskeyword(name):
        reason = "is a Python keyword"
    elif not name.isidentifier():
        reason = "is no Python identifier"
    elif name in _RESERVED:
        reason = "clashes with a name in the generated module"
    elif name.startswith("_"):
        reason = "starts with `_`, so Pydantic would not make a field of it"
    elif name in dir(Schema):
        reason = "clashes with an attribute of Schema"
    else:
        return
    raise FieldError(name, f"the name {name!r} {reason}; choose another")


def _type_name(given: object) -> str:
    if isinstance(given, str):
        return canonical_name(given)
    if not isinstance(given, type) or "nnx.Variable" not in map(class_name, given.__mro__):
        raise SchemaError(f'{given!r} is no Variable type; write a name such as "nnx.Param"')
    if "<locals>" in given.__qualname__ or given.__module__ == "__main__":
        raise SchemaError(f"generated code cannot import {given!r}; define it in a module")
    return class_name(given)


@contextmanager
def _as_schema_error(subject: str) -> Iterator[None]:
    """Turns a Pydantic `ValidationError` into a `SchemaError` about `subject`."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for details in error.errors():
            location = ".".join(map(str, details["loc"]))
            problems.append(f"{location}: {details['msg']}")
        raise SchemaError(f"{subject}: {'; '.join(problems)}", problems) from None
