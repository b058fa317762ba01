"""`schemagen init [module:function]`."""

import contextlib
import keyword
from argparse import Namespace

from schemagen.cli import CLEAN
from schemagen.cli._shared import project_of
from schemagen.errors import SchemaError, StateError, UsageError
from schemagen.schema.compiler import starter
from schemagen.schema.compiler.output import Change
from schemagen.schema.compiler.stand_ins import StandIns
from schemagen.schema.declaration import Options

_DEFAULT_NAME = "training"


def run(arguments: Namespace) -> int:
    name, factory = arguments.name, arguments.factory
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_"):
        raise UsageError(f"{name!r} cannot name a module; choose a name such as 'pretrain'.")
    try:
        Options(factory=factory)
    except SchemaError as error:
        raise UsageError(str(error)) from None
    project = project_of(arguments)
    file = project.schemas / f"{name}.py"
    if file.exists():
        raise UsageError(f"{project.relative(file)} exists already. Choose another with --name.")

    collections = list(starter.USUAL)
    if factory:
        from schemagen.tools.tracing_factories import sketch

        stand_ins = StandIns(project)
        with project.importable(), stand_ins.installed(), contextlib.chdir(project.root):
            collections = starter.fit(sketch(factory))
        if not collections:
            raise StateError(f"The state that {factory} returns has no leaves.")
        if name == _DEFAULT_NAME and len(stand_ins.names) == 1:
            name = stand_ins.names[0]  # The trainer has said what it calls its schema.
            file = project.schemas / f"{name}.py"
    Change(file, None, starter.starter(name, collections, factory)).apply()
    then = "`schemagen build` and `schemagen lock`" if factory else "`schemagen build`"
    print(f"Wrote {project.relative(file)}. Read it, then run {then}.")
    return CLEAN
