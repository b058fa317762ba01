"""The options of a manager. `Compiled.open_manager` says what each means."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypedDict

from jax.sharding import Mesh

from schemagen.checkpoint.step_info import StepInfo
from schemagen.errors import UsageError, did_you_mean
from schemagen.history.retention import Best, require_positive
from schemagen.storage.files import Directory

OnCommit = Callable[[StepInfo], object]


class ManagerOptions(TypedDict, total=False):
    mesh: Mesh | None
    config: object
    may_change: Iterable[str] | None
    every: int | Literal["idle"] | None
    every_seconds: float | None
    keep: int | None
    keep_every: int | None
    keep_best: Best | Sequence[Best] | None
    local_directory: Directory | None
    local_every: int
    compress: bool | None
    commit_file: bool
    host_memory: int | None
    signals: Iterable[str | int]
    on_commit: OnCommit | None


def check_options(options: ManagerOptions) -> None:
    """Checks what no part of the manager checks for itself."""
    for name in options.keys() - ManagerOptions.__annotations__.keys():
        hint = did_you_mean(name, ManagerOptions.__annotations__)
        raise TypeError(f"open_manager() got an unexpected keyword argument {name!r}{hint}")
    on_commit = options.get("on_commit")
    if on_commit is not None and not callable(on_commit):
        raise UsageError(f"`on_commit` is a function that takes a StepInfo, not {on_commit!r}.")
    if options.get("host_memory") is not None:
        require_positive(host_memory=options["host_memory"])
