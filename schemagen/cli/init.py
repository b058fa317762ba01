"""The `init` command, which writes a starter schema, optionally fitted to a state or old run."""

import contextlib
import keyword
from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from schemagen.cli import CLEAN
from schemagen.cli.common import project_of
from schemagen.errors import SchemaError, SchemagenError, StateError, UsageError
from schemagen.plan.comparison import display
from schemagen.plan.paths import quote
from schemagen.plan.spec import Role, Spec
from schemagen.schema.compiler import starter
from schemagen.schema.compiler.emit import FileChange
from schemagen.schema.compiler.starter import StandIns
from schemagen.schema.declaration import Options
from schemagen.storage.files import locate

if TYPE_CHECKING:
    from schemagen.checkpoint.restore.origins import Origin

_DEFAULT_NAME = "training"


def run_init(arguments: Namespace) -> int:
    """Writes a starter schema, and prints what to do next."""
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

    if arguments.run and not factory:
        raise UsageError("`--from` needs the function that builds the state, as `module:function`.")

    spec, notes = Spec(name, starter.USUAL), ""
    if factory:
        stand_ins = StandIns(project)
        old_run = arguments.run and locate(arguments.run).url
        with project.importable(), stand_ins.installed(), contextlib.chdir(project.root):
            spec, notes = _fit(name, factory, old_run)
        if name == _DEFAULT_NAME and len(stand_ins.names) == 1:
            spec = replace(spec, name=stand_ins.names[0])  # The name that the trainer imports.
            file = project.schemas / f"{spec.name}.py"
    FileChange(file, None, starter.starter(spec, factory)).apply()
    print(notes, end="")
    then = "`schemagen build` and `schemagen lock`" if factory else "`schemagen build`"
    print(f"Wrote {project.relative(file)}. Read it, then run {then}.")
    return CLEAN


def _fit(name: str, factory: str, old_run: str | None) -> tuple[Spec, str]:
    """Returns a schema that fits the factory's state, and notes for the user about `old_run`."""
    # These import JAX, which `init` without a factory does not need.
    from schemagen.state.survey import Rules
    from schemagen.tools.tracing_factories import trace, unrouted_state_of

    flat = trace(factory)
    state = unrouted_state_of(flat)
    if not state.leaves:
        raise StateError(f"The state that {factory} returns has no leaves.")
    spec, notes = Spec(name, tuple(starter.fit(state))), ""
    if old_run:
        from schemagen.tools.adopting import adopt

        spec, origin = adopt(name, flat, old_run)
        notes = _adoption_notes(spec, origin)
    try:
        built, _ = starter.build(spec, factory)
        Rules(built, ancestry=state.ancestry).survey(flat, strict=False)
    except SchemagenError as error:
        raise StateError(
            f"No schema was written, since this one does not build. {error}\n"
            f"Start from it by hand:\n{starter.starter(spec, factory)}"
        ) from None
    return spec, notes


def _adoption_notes(spec: Spec, origin: "Origin") -> str:
    """Returns what the user must know to go on with a run that another writer has saved."""
    lines = [f"The schema restores {origin.name}, and new checkpoints will have the same items."]
    extras = {key: x for key, x in origin.manifest.extras.items() if key not in spec.item_names}
    if extras:
        lines.append("Pass these `extras` to `restore_or_init`, and each changed value to `save`:")
    for key, extra in extras.items():
        value = "your iterator, or an object with `save(folder)` and `load(folder)`"
        if extra.kind == "value":
            value = f"a default for {display(extra.readable())}"
        lines.append(f"  {quote(key)}: {value}")
    if spec.with_role(Role.FROZEN):
        lines.append("The run lacks the Frozen weights. Load them in your target, or pass `base=`.")
    if spec.migrations:
        lines.append("The run lacks the leaves that the migration adds, so those start anew.")
    if spec.counts_from == 0:
        lines.append("The run counts from 0, so `manager.until(9)` yields the steps 0 to 8.")
    return "\n".join(lines) + "\n"
