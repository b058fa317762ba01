"""Runs a schema file, and lowers its class to a `Spec`.

The types and functions that it names are looked up in source code, since importing their modules
would import JAX.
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
from typing import NamedTuple

from pydantic import PydanticUserError

import schemagen
from schemagen.errors import SchemaError, did_you_mean, summarize
from schemagen.plan.spec import NNX_ANCESTRY, Collection, Spec
from schemagen.schema.compiler.project import Project
from schemagen.schema.declaration import Options, Schema
from schemagen.schema.locks import UNNAMED


class TypeLocation(NamedTuple):
    module: str  # What to import.
    attribute: str  # The dotted path within it.


def split_type(name: str) -> TypeLocation:
    parts = name.split(".")
    depth = max(len(_find_modules(parts[:-1])), 1)
    # Beyond what can be found here, go by convention: a capital starts the name of a class.
    while depth < len(parts) - 1 and not parts[depth][:1].isupper():
        depth += 1
    return TypeLocation(".".join(parts[:depth]), ".".join(parts[depth:]))


def why_unknown(name: str, vouched: bool = False) -> str | None:
    """The reason why `name` is no type, or None. Call this within `project.importable()`.

    A type that is `vouched` for may lie in a package that is not installed.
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
    if did_you_mean(attribute, defined):  # With the module in front, any two names look alike.
        hint = did_you_mean(name, [f"{module}.{each}" for each in defined])
    return f"{unknown}: {module} does not define it{hint}"


def why_no_function(name: str) -> str | None:
    """The reason why "module:function" names nothing, or None. It needs `project.importable()`."""
    module, _, function = name.partition(":")
    parts = module.split(".")
    found = _find_modules(parts)
    if len(found) < len(parts):
        return f"there is no module {module!r}"
    defined = _top_level_names(found[-1])
    if defined is None or function in defined:
        return None
    return f"{module} does not define {function}{did_you_mean(function, defined)}"


def _is_python_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _find_modules(parts: list[str]) -> list[ModuleSpec]:
    """As many packages and modules along `parts` as exist, without running any."""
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
    """Any finder may know a top-level name: that of an editable install, say."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, None)
        if spec is not None:
            return spec
    return None


def _top_level_names(spec: ModuleSpec) -> set[str] | None:
    """None if the source does not tell."""
    if spec.origin is None:
        return set()
    try:
        names = set(_bound_names(ast.parse(Path(spec.origin).read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return None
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
    file: Path
    spec: Spec
    options: Options
    doc: str
    class_line: int
    field_lines: Mapping[str, int]  # Of each assignment in the class.

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock")

    @property
    def factories(self) -> Mapping[str, str]:
        """By the name of their variant."""
        factory = self.options.factory
        if isinstance(factory, str):
            return {UNNAMED: factory}
        return factory or {}

    def line_of(self, field: str) -> int:
        return self.field_lines.get(field, self.class_line)


class InvalidSchemaError(SchemaError):
    def __init__(self, file: Path, line: int, message: str) -> None:
        super().__init__(message)
        self.file = file
        self.line = line


def load_schema(project: Project, file: Path) -> LoadedSchema:
    """Call this within `project.importable()`."""
    _require_importable_name(file)
    try:
        tree = ast.parse(file.read_bytes(), str(file))
        module = _execute(project, file, tree)
    except (Exception, SystemExit) as error:
        raise _locate(project, file, error) from None

    cls = _schema_class(module, file)
    class_line, field_lines = _lines(tree, cls.__name__)
    if not any(field.default.role.saved for field in cls.model_fields.values()):
        raise InvalidSchemaError(file, class_line, f"{cls.__name__} declares nothing to save")
    doc = inspect.cleandoc(vars(cls).get("__doc__") or "")
    return LoadedSchema(file, lower(cls, file.stem), cls.options, doc, class_line, field_lines)


def _require_importable_name(file: Path) -> None:
    if _is_python_name(file.stem):
        return
    cause = "a Python keyword" if keyword.iskeyword(file.stem) else "no Python identifier"
    message = f"{file.stem!r} is {cause}, so its module could not be imported; rename the file"
    raise InvalidSchemaError(file, 1, message)


def _schema_class(module: types.ModuleType, file: Path) -> type[Schema]:
    """The one that the file defines, as opposed to those that it imports."""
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


def lower(cls: type[Schema], name: str) -> Spec:
    collections = []
    for field_name, field in cls.model_fields.items():
        declared = field.default
        collections.append(
            Collection(
                field_name,
                declared.role,
                declared.types,
                declared.under,
                declared.of,
                declared.warm_start,
            )
        )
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
        may_change=tuple(options.may_change),
        secrets=tuple(options.secrets),
        not_secret=tuple(options.not_secret),
        may_drift=tuple(options.may_drift),
        items=dict(options.items),
        beside=tuple(options.beside),
        pure_dicts=options.pure_dicts,
        step_name=options.step_name,
    )


def _execute(project: Project, file: Path, tree: ast.Module) -> types.ModuleType:
    parts: tuple[str, ...] = (file.stem,)
    if file.is_relative_to(project.root):
        parts = file.relative_to(project.root).with_suffix("").parts
    module = types.ModuleType(".".join(parts))
    module.__file__ = str(file)
    module.__package__ = ".".join(parts[:-1])
    # Pydantic looks annotations up there. Another schema that imports this one gets its own copy.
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
    """The line of the class, and that of each assignment in it."""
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
    """Blames the innermost line of a schema that led to the error."""
    if isinstance(error, SyntaxError):
        message = f"syntax error: {error.msg}"
        return InvalidSchemaError(Path(error.filename or file), error.lineno or 1, message)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        source = Path(frame.filename)
        if source.is_relative_to(project.schemas):
            return InvalidSchemaError(source, frame.lineno or 1, _explain(error))
    return InvalidSchemaError(file, 1, _explain(error))


def _explain(error: BaseException) -> str:
    if isinstance(error, SchemaError):
        return str(error)
    if isinstance(error, PydanticUserError) and error.code == "model-field-missing-annotation":
        name = error.message.partition("`")[2].partition(" ")[0]
        return f"{name!r} needs an annotation, as in `{name}: Params = Params(...)`"
    text = summarize(error)
    if isinstance(error, ImportError) and error.name == "schemagen":
        name = str(error).split("'")[1]
        return f"schemagen has no {name!r}{did_you_mean(name, schemagen.__all__)}"
    if isinstance(error, NameError | AttributeError) and error.name:
        if error.name in schemagen.__all__:
            return f"{text}; import it from schemagen"
        return text + did_you_mean(error.name, schemagen.__all__)
    return text
