"""Lets `init` import a trainer that imports a generated module which is yet to be built."""

import importlib.abc
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from schemagen.plan.spec import Spec
from schemagen.schema.compiler import starter
from schemagen.schema.compiler.emit import emit
from schemagen.schema.compiler.load import load_schema
from schemagen.schema.compiler.output import Change
from schemagen.schema.compiler.project import Project, configure


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For a generated module that has no schema, it supplies that of the usual schema, in memory.

    Attributes:
        names: the schemas that were asked for.
    """

    def __init__(self, project: Project) -> None:
        self.names: list[str] = []
        self._project = project
        self._modules: list[str] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        sys.meta_path.append(self)  # Last, so that it is asked only for what is missing.
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for module in self._modules:
                sys.modules.pop(module, None)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        name = fullname.rpartition(".")[2]
        generated = self._project.generated
        folders = [Path(folder).resolve() for folder in path or sys.path]
        if name == generated.name and generated.parent in folders:
            package = ModuleSpec(fullname, self, is_package=True)
            package.submodule_search_locations = [str(generated)]
            return package
        has_schema = (self._project.schemas / f"{name}.py").exists()
        if path and generated in folders and not has_schema and not name.startswith("_"):
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._modules.append(module.__name__)
        if hasattr(module, "__path__"):
            return
        name = module.__name__.rpartition(".")[2]
        self.names.append(name)
        exec(_usual_module(name), vars(module))


def _usual_module(name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        scratch = configure(Path(folder).resolve(), None)
        file = scratch.schemas / f"{name}.py"
        Change(file, None, starter.starter(Spec(name, starter.USUAL), None)).apply()
        with scratch.importable():
            return emit(load_schema(scratch, file), header="")
