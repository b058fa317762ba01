"""Edits: how the leaves of an old checkpoint become those of today's state.

Each path is a prefix. An edit of a parameter carries its optimizer moments along, and an edit
that matches nothing is an error.
"""

from dataclasses import dataclass
from typing import NamedTuple

from schemagen.core import dtypes
from schemagen.core.errors import SchemaError, did_you_mean
from schemagen.core.paths import Path, count_wildcards, parse_pattern, quote


class Patterns(NamedTuple):
    """The parsed paths of an edit. `new` is None if the edit moves nothing."""

    old: Path
    new: Path | None = None


class Edit:
    """The base of `Rename`, `Add`, `Drop`, `Cast`, `Stack` and `Unstack`."""

    def __post_init__(self) -> None:
        self.patterns()

    def patterns(self) -> Patterns:
        raise NotImplementedError

    def arguments(self) -> list[str]:
        """The Python source of each argument."""
        return [quote(v) if isinstance(v, str) else f"{k}={v!r}" for k, v in vars(self).items()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.arguments())})"


@dataclass(frozen=True, repr=False)
class Rename(Edit):
    """Moves what is stored under `old` to `new`; each `*` carries over.

    >>> Rename("model/layers/*/mlp", "model/layers/*/ffn")
    Rename("model/layers/*/mlp", "model/layers/*/ffn")
    """

    old: str
    new: str

    def patterns(self) -> Patterns:
        old, new = parse_pattern(self.old), parse_pattern(self.new)
        if count_wildcards(old) != count_wildcards(new):
            raise SchemaError(f"{self}: both paths need the same number of `*`")
        return Patterns(old, new)


@dataclass(frozen=True, repr=False)
class _InPlace(Edit):
    path: str

    def patterns(self) -> Patterns:
        return Patterns(parse_pattern(self.path))


class Add(_InPlace):
    """Gives the leaves under `path` that the checkpoint lacks their initial value."""


class Drop(_InPlace):
    """Discards what is stored under `path`."""


@dataclass(frozen=True, repr=False)
class Cast(_InPlace):
    """Converts the leaves under `path` that the target holds as `dtype`."""

    dtype: str

    def __init__(self, path: str, dtype: object) -> None:
        name = str(getattr(dtype, "__name__", dtype))
        if name not in dtypes.BITS:
            raise SchemaError(f"Cast: unknown dtype {name!r}{did_you_mean(name, dtypes.BITS)}")
        object.__setattr__(self, "path", path)
        object.__setattr__(self, "dtype", name)
        self.patterns()


@dataclass(frozen=True, repr=False)
class _Restack(Edit):
    old: str
    new: str
    axis: int = 0

    def _split(self, layers: str, stacked: str) -> tuple[Path, Path]:
        """Parses both sides. The last `*` of `layers` is the index; `/*` is implied."""
        if type(self.axis) is not int:
            raise SchemaError(f"{self}: axis must be an integer")
        many, one = parse_pattern(layers), parse_pattern(stacked)
        if count_wildcards(many) == count_wildcards(one):
            many = (*many, "*")
        if count_wildcards(many) != count_wildcards(one) + 1:
            raise SchemaError(f"{self}: the unstacked path needs one more `*`, for the index")
        return many, one


class Stack(_Restack):
    """Stacks numbered layers for a scan: `Stack("model/layers/*", "model/layers")`.

    A leaf with too few axes, such as an RNG key, is stacked on a new last axis.
    """

    def patterns(self) -> Patterns:
        return Patterns(*self._split(self.old, self.new))


class Unstack(_Restack):
    """Splits scanned layers: `Unstack("model/layers", "model/layers/*")`.

    A leaf with too few axes, such as an RNG key, is split along its last axis.
    """

    def patterns(self) -> Patterns:
        many, one = self._split(self.new, self.old)
        return Patterns(one, many)
