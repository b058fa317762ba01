"""Finds a project's root, its settings and its schema files."""

import importlib
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from schemagen.core.errors import SchemagenError, did_you_mean

_DEFAULTS = {"schemas": "schemas", "generated": "generated"}


class ProjectError(SchemagenError):
    """The project's folders, settings or repository keep a command from running."""


@dataclass(frozen=True)
class Project:
    root: Path
    schemas: Path
    generated: Path

    def schema_files(self) -> list[Path]:
        return sorted(p for p in self.schemas.glob("*.py") if not p.name.startswith(("_", ".")))

    def require_schemas(self) -> None:
        if not self.schema_files():
            raise ProjectError(
                f"There is no schema in {self.schemas}. `schemagen init` writes one."
            )

    def relative(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Lets schemas and factories import from the root, and forgets those imports afterwards."""
        package = self.relative(self.schemas).partition("/")[0]
        hidden = {
            n: sys.modules.pop(n) for n in list(sys.modules) if _top(n) == package != "schemagen"
        }
        before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
        # Bytecode goes stale in silence when a file changes twice within a second.
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(self.root))
        importlib.invalidate_caches()
        if package.isidentifier() and not (self.root / package / "__init__.py").exists():
            # Else any installed package of the same name would win over this folder.
            sys.modules.setdefault(package, ModuleType(package)).__path__ = [
                str(self.root / package)
            ]
        try:
            yield
        finally:
            sys.path.remove(str(self.root))
            sys.dont_write_bytecode = wrote_bytecode
            added = sys.modules.keys() - before
            tops = set(map(_top, added)) - {"schemagen"}
            local = {
                t for t in tops if (self.root / t).is_dir() or (self.root / f"{t}.py").is_file()
            }
            for name in added:
                if _top(name) in local:
                    del sys.modules[name]
            sys.modules.update(hidden)


def _top(module: str) -> str:
    return module.partition(".")[0]


def find_project(start: Path) -> Project:
    """The nearest project at or above `start`, within its repository; else one at `start`."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if (folder / "pyproject.toml").is_file() or _has_schemas(folder):
            return project_at(folder)
        if (folder / ".git").exists():
            break
    return configure(start, None)


def project_at(root: Path) -> Project:
    pyproject = root / "pyproject.toml"
    settings = read_settings(pyproject.read_bytes(), pyproject) if pyproject.is_file() else None
    return configure(root, settings)


def _has_schemas(folder: Path) -> bool:
    files = (folder / _DEFAULTS["schemas"]).glob("*.py")
    return any(b"schemagen" in file.read_bytes() for file in files if file.is_file())


def read_settings(data: bytes, origin: object) -> dict[str, str] | None:
    """The `[tool.schemagen]` table of a pyproject.toml, if it has one."""
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise ProjectError(f"{origin} is not valid TOML: {error}") from None
    except RecursionError:
        raise ProjectError(f"{origin} is nested too deeply.") from None
    settings = tools.get("schemagen") if isinstance(tools, dict) else None
    if settings is None:
        return None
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
    folders = {key: (root / text).resolve() for key, text in (_DEFAULTS | (settings or {})).items()}
    if folders["schemas"] == folders["generated"]:
        raise ProjectError("[tool.schemagen] needs two different folders for schemas and generated")
    return Project(root, **folders)
