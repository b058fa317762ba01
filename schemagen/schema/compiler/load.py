"""Runs a schema file, and converts its class to a `Spec`, the schema as plain data.

The types and functions that a schema names are looked up in source code, since importing their
modules would import JAX.
"""

import ast
import inspect
import keyword
import sys
import traceback
import types
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

import schemagen
from schemagen.errors import SchemaError, did_you_mean, summarize
from schemagen.plan.spec import NNX_ANCESTRY, Collection, ExtraSpec, Spec
from schemagen.schema.compiler.literals import PLAIN_TYPES, type_source, value_source
from schemagen.schema.compiler.project import Project
from schemagen.schema.declaration import NO_DEFAULT, Extra, FieldError, Options, Schema, Selection
from schemagen.schema.locks import UNNAMED


class TypeLocation(NamedTuple):
    """The module that defines a Variable type, and the type's name within that module."""

    module: str  # What to import.
    attribute: str  # The dotted path within that module.


def split_type(name: str) -> TypeLocation:
    """Splits a type's dotted name into its module and attribute, without importing anything.

    "my.layers.Block.Counter" gives the module "my.layers" and the attribute "Block.Counter".
    """
    parts = name.split(".")
    depth = max(len(_find_modules(parts[:-1])), 1)
    # Past the modules that are installed, go by convention: a capital starts the name of a class.
    while depth < len(parts) - 1 and not parts[depth][:1].isupper():
        depth += 1
    return TypeLocation(".".join(parts[:depth]), ".".join(parts[depth:]))


def why_unknown(name: str, vouched: bool = False) -> str | None:
    """Returns why `name` is not a known type, or None if it may be one.

    With `vouched`, which means that the lock knows the type, it passes even if its package is not
    installed. Call this within `project.importable()`.
    """
    if name in NNX_ANCESTRY:
        return None
    parts = name.split(".")
    unknown = f"unknown type {name!r}"
    if "/" in name:
        return f"{unknown}; a path goes in `under=`"
    if not all(_is_python_name(part) for part in parts):
        return unknown + did_you_mean(name, NNX_ANCESTRY)
    if len(parts) == 1 or parts[0] == "nnx":
        hint = did_you_mean(f"nnx.{parts[-1]}", NNX_ANCESTRY)
        return unknown + (hint or '; write "nnx.Param" or "my.module.Counter"')

    module, attribute = split_type(name)
    module_parts = module.split(".")
    found = _find_modules(module_parts)
    if vouched and not found:
        return None
    if len(found) < len(module_parts):
        return f"{unknown}: there is no module {module!r}{did_you_mean(name, NNX_ANCESTRY)}"
    defined = _top_level_names(found[-1])
    if defined is None or attribute.partition(".")[0] in defined:
        return None
    hint = ""
    # Compare the bare names first: with the module in front, any two names look alike.
    if did_you_mean(attribute, defined):
        hint = did_you_mean(name, [f"{module}.{each}" for each in defined])
    return f"{unknown}: {module} does not define it{hint}"


def why_no_function(name: str) -> str | None:
    """Returns why `name`, a "module:function", names no function, or None if it may name one.

    Call this within `project.importable()`.
    """
    module, _, function = name.partition(":")
    parts = module.split(".")
    found = _find_modules(parts)
    if len(found) < len(parts):
        return f"there is no module {module!r}"
    defined = _top_level_names(found[-1])
    if defined is None or function.partition(".")[0] in defined:
        return None
    return f"{module} does not define {function}{did_you_mean(function, defined)}"


def _is_python_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _find_modules(parts: list[str]) -> list[ModuleSpec]:
    """Finds the modules along the dotted name `parts`, up to the first missing one. Runs none."""
    found: list[ModuleSpec] = []
    for part in parts:
        if found:
            spec = PathFinder.find_spec(part, list(found[-1].submodule_search_locations or ()))
        else:
            spec = _find_top_level(part)
        if spec is None:
            break
        if spec.submodule_search_locations is not None:
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        found.append(spec)
    return found


def _find_top_level(name: str) -> ModuleSpec | None:
    """Finds a top-level module by asking every finder, since an editable install has its own."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None)
        if spec is not None:
            return spec
    return None


def _top_level_names(spec: ModuleSpec) -> set[str] | None:
    """Returns the names that a module defines, or None if its source code does not tell."""
    if spec.origin is None:  # A namespace package has no source, and defines nothing.
        return set()
    try:
        names = set(_bound_names(ast.parse(Path(spec.origin).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return None
    # A star import or a module-level `__getattr__` can supply any name.
    if "*" in names or "__getattr__" in names:
        return None
    return names


def _bound_names(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.ClassDef() | ast.FunctionDef():
                yield child.name
            case ast.alias():
                yield child.asname or child.name
            case ast.Name(ctx=ast.Store()):
                yield child.id
            case _:
                yield from _bound_names(child)


@dataclass(frozen=True)
class LoadedSchema:
    """A schema file that has been run: its `Spec`, its options and its line numbers."""

    file: Path
    spec: Spec
    options: Options
    doc: str  # The class's own docstring, or "" if it has none.
    class_line: int
    field_lines: Mapping[str, int]  # The line number of each assignment in the class.
    type_modules: frozenset[str]  # The modules that the types of its extras name.

    @property
    def lock_file(self) -> Path:
        """The path of the schema's lock, which need not exist."""
        return self.file.with_suffix(".lock")

    @property
    def factories(self) -> Mapping[str, str]:
        """The factory of each variant, by the variant's name. A lone factory is `UNNAMED`."""
        factory = self.options.factory
        if isinstance(factory, str):
            return {UNNAMED: factory}
        return factory or {}

    def line_of(self, field: str) -> int:
        """Returns the line that assigns `field`, or the class's line if none does."""
        return self.field_lines.get(field, self.class_line)


class InvalidSchemaError(SchemaError):
    """An error in a schema file, with the file and line that caused it."""

    def __init__(self, file: Path, line: int, message: str) -> None:
        super().__init__(message)
        self.file = file
        self.line = line


def load_schema(project: Project, file: Path) -> LoadedSchema:
    """Runs a schema file and returns its schema, or raises `InvalidSchemaError`.

    Call this within `project.importable()`.
    """
    _require_importable_name(file)
    try:
        tree = ast.parse(file.read_bytes(), str(file))
        module = _execute(project, file, tree)
    except (Exception, SystemExit) as error:
        raise _locate(project, file, error) from None
    cls = _schema_class(module, file)
    class_line, field_lines = _lines(tree, cls.__name__)
    type_modules: set[str] = set()
    try:
        spec = lower(cls, file.stem, type_modules)
    except FieldError as error:
        raise InvalidSchemaError(
            file, field_lines.get(error.field, class_line), str(error)
        ) from None
    if not any(collection.role.saved for collection in spec.collections):
        raise InvalidSchemaError(file, class_line, f"{cls.__name__} declares nothing to save")
    doc = inspect.cleandoc(vars(cls).get("__doc__") or "")
    modules = frozenset(type_modules)
    return LoadedSchema(file, spec, cls.options, doc, class_line, field_lines, modules)


def _require_importable_name(file: Path) -> None:
    if _is_python_name(file.stem):
        return
    cause = "a Python keyword" if keyword.iskeyword(file.stem) else "no Python identifier"
    message = f"{file.stem!r} is {cause}, so its module could not be imported; rename the file"
    raise InvalidSchemaError(file, 1, message)


def _schema_class(module: types.ModuleType, file: Path) -> type[Schema]:
    """Returns the one Schema subclass that the file defines. Imported ones do not count."""
    classes = set()
    for value in vars(module).values():
        is_schema = isinstance(value, type) and issubclass(value, Schema)
        if is_schema and value.__module__ == module.__name__:
            classes.add(value)
    if len(classes) != 1:
        found = ", ".join(sorted(cls.__name__ for cls in classes)) or "none"
        raise InvalidSchemaError(
            file,
            1,
            f"a schema file defines one Schema subclass, and this one defines {found}. "
            "Files whose name starts with `_` are not compiled",
        )
    cls: type[Schema] = classes.pop()
    return cls


def lower(cls: type[Schema], name: str, type_modules: set[str]) -> Spec:
    """Converts a Schema subclass to a `Spec`, and adds the modules that its extras' types name."""
    collections = []
    extras = []
    for field_name, field in cls.model_fields.items():
        if isinstance(field.default, Extra):
            extras.append(_extra(field_name, field.annotation, field.default, type_modules))
        else:
            collections.append(_collection(field_name, field.default))
    options = cls.options
    migrations = {version: tuple(edits) for version, edits in sorted(options.migrations.items())}
    mappings = {key: tuple(entries) for key, entries in options.mappings.items()}
    return Spec(
        name,
        tuple(collections),
        layout="items" if options.items else options.layout,
        version=options.version,
        migrations=migrations,
        mappings=mappings,
        extras=tuple(extras),
        may_change=tuple(options.may_change),
        secrets=tuple(options.secrets),
        not_secret=tuple(options.not_secret),
        may_drift=tuple(options.may_drift),
        items=dict(options.items),
        beside=tuple(options.beside),
        pure_dicts=options.pure_dicts,
        step_name=options.step_name,
        counts_from=options.counts_from,
    )


def _collection(name: str, field: Selection) -> Collection:
    return Collection(name, field.role, field.types, field.under, field.of, field.warm_start)


def _extra(name: str, annotation: object, field: Extra, type_modules: set[str]) -> ExtraSpec:
    """Checks that an extra's default and type agree, and that generated code can spell them."""
    (kind,) = get_args(annotation) or (Any,)
    is_iterator = field.default is NO_DEFAULT
    try:
        source = type_source(kind, type_modules)
        if not is_iterator:
            value_source(field.default)
    except SchemaError as error:
        raise FieldError(name, f"the extra {name!r}: {error}") from None
    if is_iterator and (get_origin(kind) or kind) in PLAIN_TYPES:
        line = f"{name}: Extra[{source}] = Extra(default=...)"
        raise FieldError(name, f"a plain value needs a default; write `{line}`")
    if is_iterator:
        return ExtraSpec(name, is_iterator=True, annotation=source)
    if not _is_instance(field.default, kind):
        other = type_source(type(field.default), set())
        raise FieldError(
            name,
            f"the default {field.default!r} is no {source}; change it, or annotate the extra as "
            f"`Extra[{source} | {other}]`",
        )
    return ExtraSpec(name, default=field.default, annotation=source)


def _is_instance(value: object, kind: Any) -> bool:
    # Within a list, since Pydantic takes no config for some types by themselves.
    adapter = TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))
    try:
        adapter.validate_python([value], strict=True)
    except ValidationError:
        return False
    return True


def _execute(project: Project, file: Path, tree: ast.Module) -> types.ModuleType:
    """Runs a parsed schema file as a new module, and leaves that module out of `sys.modules`."""
    parts: tuple[str, ...] = (file.stem,)
    if file.is_relative_to(project.root):
        parts = file.relative_to(project.root).with_suffix("").parts
    module = types.ModuleType(".".join(parts))
    module.__file__ = str(file)
    module.__package__ = ".".join(parts[:-1])
    # Pydantic resolves annotations through `sys.modules`, so the module is listed while it runs.
    # Another schema that imports this one later gets its own copy.
    previous = sys.modules.get(module.__name__)
    sys.modules[module.__name__] = module
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Field name .* shadows an attribute")
            exec(compile(tree, str(file), "exec", dont_inherit=True), vars(module))
    finally:
        del sys.modules[module.__name__]
        if previous is not None:
            sys.modules[module.__name__] = previous
    return module


def _lines(tree: ast.Module, class_name: str) -> tuple[int, dict[str, int]]:
    """Returns the line number of the class, and that of each assignment in it."""
    class_line = 1
    field_lines = {}
    for node in tree.body:
        if not (isinstance(node, ast.ClassDef) and node.name == class_name):
            continue
        class_line = node.lineno
        for statement in node.body:
            match statement:
                case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                    field_lines[name] = statement.lineno
    return class_line, field_lines


def _locate(project: Project, file: Path, error: BaseException) -> InvalidSchemaError:
    """Returns `error` as an `InvalidSchemaError` at the innermost schema line that led to it."""
    if isinstance(error, SyntaxError):
        message = f"syntax error: {error.msg}"
        return InvalidSchemaError(Path(error.filename or file), error.lineno or 1, message)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        source = Path(frame.filename)
        if source.is_relative_to(project.schemas):
            line = frame.lineno or 1
            field = _field_at_fault(error)
            if field is not None:  # The error is raised at the line of the class.
                line = _line_of_field(source, line, field)
            return InvalidSchemaError(source, line, _explain(error))
    return InvalidSchemaError(file, 1, _explain(error))


def _field_at_fault(error: BaseException) -> str | None:
    if isinstance(error, FieldError):
        return error.field
    if isinstance(error, PydanticUserError) and error.code == "model-field-missing-annotation":
        return error.message.partition("`")[2].partition(" ")[0]
    return None


def _line_of_field(file: Path, class_line: int, field: str) -> int:
    tree = ast.parse(file.read_bytes())
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.lineno == class_line:
            return _lines(tree, node.name)[1].get(field, class_line)
    return class_line


def _explain(error: BaseException) -> str:
    if isinstance(error, SchemaError):
        return str(error)
    if isinstance(error, PydanticUserError) and error.code == "model-field-missing-annotation":
        name = _field_at_fault(error)
        role = "Extra" if f"`{name} = Extra(" in error.message else "Params"
        return f"{name!r} needs an annotation, as in `{name}: {role} = {role}(...)`"
    text = summarize(error)
    if isinstance(error, TypeError) and text.startswith("TypeError: Extra.__init__"):
        return "an extra is declared as `Extra(default=0)`, or as `Extra()` if it is an iterator"
    if isinstance(error, ImportError) and error.name == "schemagen":
        name = str(error).split("'")[1]
        return f"schemagen has no {name!r}{did_you_mean(name, schemagen.__all__)}"
    if isinstance(error, NameError | AttributeError) and error.name:
        if error.name in schemagen.__all__:
            return f"{text}; import it from schemagen"
        return text + did_you_mean(error.name, schemagen.__all__)
    return text
