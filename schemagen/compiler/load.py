"""Runs a schema file, and lowers its class to a `Spec`."""

import ast
import inspect
import keyword
import sys
import traceback
import types
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import PydanticUserError

import schemagen
from schemagen.compiler.project import Project
from schemagen.core.errors import SchemaError, did_you_mean, summarize
from schemagen.core.spec import Collection, Spec
from schemagen.schema import Options, Schema


@dataclass(frozen=True)
class LoadedSchema:
    file: Path
    spec: Spec
    options: Options
    doc: str
    lines: Mapping[str, int]  # Of each assignment in the class, and of the class under "".

    @property
    def lock_file(self) -> Path:
        return self.file.with_suffix(".lock")

    def line_of(self, field: str) -> int:
        return self.lines.get(field, self.lines[""])


class InvalidSchemaError(SchemaError):
    def __init__(self, file: Path, line: int, message: str) -> None:
        super().__init__(message)
        self.file, self.line = file, line


def load_schema(project: Project, file: Path) -> LoadedSchema:
    """Call this within `project.importable()`."""
    if keyword.iskeyword(file.stem) or not file.stem.isidentifier():
        cause = "a Python keyword" if keyword.iskeyword(file.stem) else "no Python identifier"
        message = f"{file.stem!r} is {cause}, so its module could not be imported; rename the file"
        raise InvalidSchemaError(file, 1, message)
    try:
        tree = ast.parse(file.read_bytes(), str(file))
        module = _execute(project, file, tree)
    except (Exception, SystemExit) as error:
        raise _locate(project, file, error) from None

    classes = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Schema)
        if value.__module__ == module.__name__
    }
    if len(classes) != 1:
        found = ", ".join(sorted(cls.__name__ for cls in classes)) or "none"
        raise InvalidSchemaError(
            file,
            1,
            f"a schema file defines one Schema subclass, and this one defines {found}. "
            "Files whose name starts with `_` are not compiled",
        )
    (cls,) = classes
    lines = _lines(tree, cls.__name__)
    if not any(field.default.role.saved for field in cls.model_fields.values()):
        raise InvalidSchemaError(file, lines[""], f"{cls.__name__} declares nothing to save")
    doc = inspect.cleandoc(vars(cls).get("__doc__") or "")
    return LoadedSchema(file, lower(cls, file.stem), cls.options, doc, lines)


def lower(cls: type[Schema], name: str) -> Spec:
    fields = ((key, field.default) for key, field in cls.model_fields.items())
    collections = tuple(Collection(key, f.role, f.types, f.under, f.of) for key, f in fields)
    options = cls.options
    migrations = {v: tuple(options.migrations[v]) for v in sorted(options.migrations)}
    mappings = {key: tuple(entries) for key, entries in options.mappings.items()}
    return Spec(name, collections, options.layout, options.version, migrations, mappings)


def _execute(project: Project, file: Path, tree: ast.Module) -> types.ModuleType:
    inside = file.is_relative_to(project.root)
    parts = file.relative_to(project.root).with_suffix("").parts if inside else (file.stem,)
    module = types.ModuleType(".".join(parts))
    module.__file__, module.__package__ = str(file), ".".join(parts[:-1])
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


def _lines(tree: ast.Module, class_name: str) -> dict[str, int]:
    lines = {"": 1}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            lines[""] = node.lineno
            for statement in node.body:
                match statement:
                    case (
                        ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)])
                    ):
                        lines[name] = statement.lineno
    return lines


def _locate(project: Project, file: Path, error: BaseException) -> InvalidSchemaError:
    if isinstance(error, SyntaxError):
        return InvalidSchemaError(
            Path(error.filename or file), error.lineno or 1, f"syntax error: {error.msg}"
        )
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(project.schemas)]
    where = (Path(ours[-1].filename), ours[-1].lineno or 1) if ours else (file, 1)
    return InvalidSchemaError(*where, _explain(error))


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
