"""Finds a project's root, its schema files and its settings: the table `[tool.schemagen]`."""

import importlib
import sys
import tomllib
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from schemagen.errors import SchemagenError, did_you_mean

_DEFAULTS = {"schemas": "schemas", "generated": "generated"}


class ProjectError(SchemagenError):
    """A fault in the project's folders, settings or repository that stops a command."""


@dataclass(frozen=True)
class Project:
    """A user's project: its root, and the folders of its schemas and its generated modules."""

    root: Path
    schemas: Path
    generated: Path

    def schema_files(self) -> list[Path]:
        """Returns the schema files in order, skipping names that start with `_` or `.`."""
        files = sorted(self.schemas.glob("*.py"))
        return [file for file in files if not file.name.startswith(("_", "."))]

    def require_schemas(self) -> None:
        """Raises `ProjectError` if the project has no schema file."""
        if not self.schema_files():
            raise ProjectError(
                f"There is no schema in {self.schemas}. `schemagen init` writes one."
            )

    def relative(self, path: Path) -> str:
        """Returns `path` for display: relative to the root, if it lies inside the project."""
        if path.is_relative_to(self.root):
            path = path.relative_to(self.root)
        return path.as_posix()

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Lets schemas and factories import from the root, and forgets those imports afterwards."""
        package = self.relative(self.schemas).partition("/")[0]
        # A `schemas` that is already imported may be another project's, so hide it meanwhile.
        hidden = _unload(package)
        loaded_before = set(sys.modules)
        bytecode_setting = sys.dont_write_bytecode
        # Write no bytecode: Python would reuse it if a file changed twice within a second.
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(self.root))
        importlib.invalidate_caches()
        folder = self.root / package
        if package.isidentifier() and not (folder / "__init__.py").exists():
            # Register the folder as a package, or an installed one of the same name would win.
            module = sys.modules.setdefault(package, ModuleType(package))
            module.__path__ = [str(folder)]
        try:
            yield
        finally:
            sys.path.remove(str(self.root))
            sys.dont_write_bytecode = bytecode_setting
            self._forget_own_modules(sys.modules.keys() - loaded_before)
            sys.modules.update(hidden)

    def _forget_own_modules(self, names: Set[str]) -> None:
        """Removes from `sys.modules` those of `names` that belong to the project."""
        packages = set(map(_package_of, names)) - {"schemagen"}
        own = set(filter(self._has_package, packages))
        for name in names:
            if _package_of(name) in own:
                del sys.modules[name]

    def _has_package(self, name: str) -> bool:
        return (self.root / name).is_dir() or (self.root / f"{name}.py").is_file()


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _unload(package: str) -> dict[str, ModuleType]:
    """Takes a package's modules out of `sys.modules`, and returns them. Never schemagen's own."""
    if package == "schemagen":
        return {}
    names = [name for name in list(sys.modules) if _package_of(name) == package]
    return {name: sys.modules.pop(name) for name in names}


def find_project(start: Path) -> Project:
    """Returns the nearest project at or above `start`, searching no further than the repository.

    If there is none, returns a project at `start` with the default settings.
    """
    start = start.resolve()
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").is_file() or _has_schemas(folder):
            return project_at(folder)
        if (folder / ".git").exists():
            break
    return configure(start, None)


def project_at(root: Path) -> Project:
    """Returns the project at `root`, with the settings of its pyproject.toml if it has one."""
    pyproject = root / "pyproject.toml"
    if not pyproject.is_file():
        return configure(root, None)
    return configure(root, read_settings(pyproject.read_bytes(), pyproject))


def _has_schemas(folder: Path) -> bool:
    files = (folder / _DEFAULTS["schemas"]).glob("*.py")
    return any(b"schemagen" in file.read_bytes() for file in files if file.is_file())


def read_settings(data: bytes, origin: object) -> dict[str, str] | None:
    """Returns the validated `[tool.schemagen]` table of a pyproject.toml, or None if absent.

    `origin` names the file in error messages.
    """
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise ProjectError(f"{origin} is not valid TOML: {error}") from None
    except RecursionError:
        raise ProjectError(f"{origin} is nested too deeply.") from None
    if not isinstance(tools, dict) or "schemagen" not in tools:
        return None
    settings = tools["schemagen"]
    if not isinstance(settings, dict):
        raise ProjectError(f"{origin}: [tool.schemagen] must be a table")
    for key, value in settings.items():
        if key not in _DEFAULTS:
            hint = did_you_mean(key, _DEFAULTS) or "; it has 'schemas' and 'generated'"
            raise ProjectError(f"{origin}: [tool.schemagen] has no setting {key!r}{hint}")
        if not isinstance(value, str) or not value:
            raise ProjectError(f"{origin}: [tool.schemagen] {key} must be a folder's path")
    return settings


def configure(root: Path, settings: dict[str, str] | None) -> Project:
    """Returns the project at `root` with the given settings, and defaults for the rest."""
    folders = _DEFAULTS | (settings or {})
    schemas = (root / folders["schemas"]).resolve()
    generated = (root / folders["generated"]).resolve()
    if schemas == generated:
        raise ProjectError("[tool.schemagen] needs two different folders for schemas and generated")
    return Project(root, schemas, generated)
