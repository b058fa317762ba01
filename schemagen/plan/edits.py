"""Edits: how the leaves of an old checkpoint become those of today's state.

Each path is a prefix. An edit of a parameter carries its optimizer moments along, and an edit
that matches nothing is an error, unless it belongs to a schema's migration. `Rename`, `Add`, `Drop`
and `Accept` also take a key of the config, such as `config:lr`, and the first three an extra, such
as `extras:data`.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from schemagen.errors import SchemaError, did_you_mean
from schemagen.plan import dtypes
from schemagen.plan.paths import (
    CONFIG,
    EXTRAS,
    Path,
    count_wildcards,
    parse_pattern,
    quote,
    section_of,
    split_section,
)


class Patterns(NamedTuple):
    """The parsed paths of an edit. `new` is None if the edit moves nothing."""

    old: Path
    new: Path | None = None


class Edit:
    """The base of `Rename`, `Add`, `Drop`, `Accept`, `Cast`, `Resize`, `Stack` and `Unstack`."""

    sections: ClassVar[tuple[Path, ...]] = ()  # Those that it may name, besides the state.

    def __post_init__(self) -> None:
        self.patterns()

    def patterns(self) -> Patterns:
        """Returns the edit's paths, parsed into patterns."""
        raise NotImplementedError

    def _parse(self, text: object) -> Path:
        path = split_section(parse_pattern(text))
        section = section_of(path)
        if section and section not in self.sections:
            raise SchemaError(f"{self}: this edit does not apply to `{section[0]}`")
        if section == EXTRAS and len(path) != 2:
            raise SchemaError(f'{self}: name one whole extra, as in "extras:data"')
        return path

    def arguments(self) -> list[str]:
        """Returns the Python source of each argument."""
        arguments = []
        for name, value in vars(self).items():
            if isinstance(value, str):
                arguments.append(quote(value))
            else:
                arguments.append(f"{name}={value!r}")
        return arguments

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.arguments())})"


@dataclass(frozen=True, repr=False)
class Rename(Edit):
    """Moves stored leaves to another path.

    Args:
        old: the prefix that they have in the checkpoint. It may hold `*`.
        new: the prefix that they have in the target. Each `*` carries over.

    Raises:
        SchemaError: a path is invalid, or the two differ in their number of `*`.

    >>> Rename("model/layers/*/mlp", "model/layers/*/ffn")
    Rename("model/layers/*/mlp", "model/layers/*/ffn")
    """

    sections = (CONFIG, EXTRAS)

    old: str
    new: str

    def patterns(self) -> Patterns:
        old, new = self._parse(self.old), self._parse(self.new)
        if section_of(old) != section_of(new):
            raise SchemaError(
                f"{self}: both paths must lie in the state, in `config:` or in `extras:`"
            )
        if count_wildcards(old) != count_wildcards(new):
            raise SchemaError(f"{self}: both paths need the same number of `*`")
        return Patterns(old, new)


@dataclass(frozen=True, repr=False)
class _InPlace(Edit):
    """An edit that takes one path, and moves no leaf."""

    path: str

    def patterns(self) -> Patterns:
        return Patterns(self._parse(self.path))


class Add(_InPlace):
    """Gives leaves that the checkpoint lacks their initial value.

    Args:
        path: their prefix in the target.

    Raises:
        SchemaError: the path is invalid.

    >>> Add("model/head")
    Add("model/head")
    """

    sections = (CONFIG, EXTRAS)


class Drop(_InPlace):
    """Discards stored leaves.

    Args:
        path: their prefix in the checkpoint.

    Raises:
        SchemaError: the path is invalid.

    >>> Drop("model/head")
    Drop("model/head")
    """

    sections = (CONFIG, EXTRAS)


class Accept(_InPlace):
    """Lets a resume go on although the code gives another value, as `accept=` does.

    Args:
        path: a key of the config, or the path of a setting or of an optimizer's state.

    Raises:
        SchemaError: the path is invalid.

    >>> Accept("config:optimizer/lr")
    Accept("config:optimizer/lr")
    """

    sections = (CONFIG,)


class Resize(_InPlace):
    """Lets leaves grow or shrink: the overlap keeps its values, the rest takes initial ones.

    Args:
        path: their prefix in the checkpoint. Each must keep its number of axes.

    Raises:
        SchemaError: the path is invalid.

    >>> Resize("model/embed")
    Resize("model/embed")
    """


@dataclass(frozen=True, repr=False)
class Cast(_InPlace):
    """Converts stored leaves. They may be rounded, but a value that overflows is an error.

    Args:
        path: their prefix in the checkpoint.
        dtype: a type or its name. Only leaves that have this dtype in the target are converted.

    Raises:
        SchemaError: the path or the type is invalid.

    >>> Cast("model", "bfloat16")
    Cast("model", "bfloat16")
    """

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
    """An edit that converts between numbered layers and one stacked leaf."""

    old: str
    new: str
    axis: int = 0

    def _split(self, layers: str, stacked: str) -> tuple[Path, Path]:
        """Parses both paths. The last `*` of `layers` is the index, and is added if missing.

        So `Stack("model/layers", "model/scan")` means `Stack("model/layers/*", "model/scan")`.
        """
        if type(self.axis) is not int:
            raise SchemaError(f"{self}: axis must be an integer")
        many, one = self._parse(layers), self._parse(stacked)
        if count_wildcards(many) == count_wildcards(one):
            many = (*many, "*")
        if count_wildcards(many) != count_wildcards(one) + 1:
            raise SchemaError(f"{self}: the unstacked path needs one more `*`, for the index")
        return many, one


class Stack(_Restack):
    """Stacks numbered layers for a scan.

    Args:
        old: the layers, with a `*` for their number.
        new: the prefix of the stacked leaves.
        axis: the new axis. A leaf with too few axes, such as an RNG key, gets a new last one.

    Raises:
        SchemaError: a path or the axis is invalid.

    >>> Stack("model/layers/*", "model/layers", axis=1)
    Stack("model/layers/*", "model/layers", axis=1)
    """

    def patterns(self) -> Patterns:
        return Patterns(*self._split(self.old, self.new))


class Unstack(_Restack):
    """Splits scanned layers into numbered ones.

    Args:
        old: the prefix of the stacked leaves.
        new: the layers, with a `*` for their number.
        axis: the axis of layers. A leaf with too few axes, such as an RNG key, uses its last.

    Raises:
        SchemaError: a path or the axis is invalid.

    >>> Unstack("model/layers", "model/layers/*", axis=1)
    Unstack("model/layers", "model/layers/*", axis=1)
    """

    def patterns(self) -> Patterns:
        many, one = self._split(self.new, self.old)
        return Patterns(one, many)
