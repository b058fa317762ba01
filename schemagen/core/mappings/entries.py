"""The entries of a mapping, as a schema declares them."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from schemagen.core.edits import Add, Cast
from schemagen.core.errors import SchemaError, UsageError, did_you_mean
from schemagen.core.mappings.patterns import axes_of, parse_axes
from schemagen.core.mappings.templates import Template
from schemagen.core.paths import quote

MAX_VALUES = 100_000  # Of one variable, and of the tensors in one stack.
_SHORT = 60  # A longer list gets one line for each value in generated code.


class Declared:
    """The base of `Tensor`, `Skip` and `Lora`."""

    def arguments(self) -> list[str]:
        """The Python source of each argument."""
        raise NotImplementedError

    def __repr__(self) -> str:
        text = ", ".join(self.arguments())
        for block, line in ((",\n    ", ", "), (",\n", ""), ("\n    ", "")):
            text = text.replace(block, line)
        return f"{type(self).__name__}({text})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))


class Tensor(Declared):
    """Pairs published tensors with leaves, for import and export alike.

    An `{x}` in both `name` and `path` is carried over. One in `name` alone stacks tensors along
    the axis `x` on the pattern's right, and one in `path` alone splits a tensor along the axis
    `x` on its left. The parts of a split may differ in size.

    Args:
        name: the tensor's name in the files.
        path: the leaf's path.
        pattern: from the tensor to the leaf, in einops' notation. The default changes nothing.
        **axes: for an axis, its size. For a variable, a list of its values, or a dict from its
            values in `name` to those in `path`.

    Raises:
        SchemaError: the pattern or a keyword is invalid.

    >>> Tensor("h.{l}.fc.weight", "model/blocks/{l}/fc/kernel", "o i -> i o")
    Tensor("h.{l}.fc.weight", "model/blocks/{l}/fc/kernel", "o i -> i o")
    """

    def __init__(
        self,
        name: str,
        path: str,
        pattern: str | None = None,
        **axes: int | Sequence[str | int] | Mapping[str, str] | Mapping[int, str | int],
    ) -> None:
        with _blaming(f"Tensor({name!r}, ...)"):
            self.sizes = {key: size for key, size in axes.items() if isinstance(size, int)}
            # For each limited variable, from its values in the name to those in the path.
            self.values = {k: _translation(k, v) for k, v in axes.items() if k not in self.sizes}
            self.name = Template(name, self.values)
            self.path = _path(path, {key: list(x.values()) for key, x in self.values.items()})
            named, placed = self.name.variables, self.path.variables
            self.stacked = tuple(x for x in named if x not in placed)
            self.split = tuple(x for x in placed if x not in named)
            self._text = pattern
            self.pattern = parse_axes(
                "... -> ..." if pattern is None else pattern, self.split, self.stacked
            )
            known = {*axes_of(self.pattern.left), *axes_of(self.pattern.right)}
            for key, size in self.sizes.items():
                if key not in known or isinstance(size, bool) or size < 1:
                    hint = did_you_mean(key, known - {key})
                    raise SchemaError(f"{key}={size} is not the size of an axis{hint}")
            for key in self.values.keys() - {*named, *placed}:
                raise SchemaError(f"{key}= lists values, but neither name nor path has {{{key}}}")

    def arguments(self) -> list[str]:
        """The Python source of each argument."""
        texts = [self.name.text, self.path.text, *filter(None, [self._text])]
        keywords = {key: _source(values) for key, values in self.values.items()} | self.sizes
        return [*map(quote, texts), *(f"{key}={value}" for key, value in keywords.items())]


class Skip(Declared):
    """Says that some published tensors have no leaf.

    Args:
        name: their name, in which `{x}` matches letters, digits and `_`.

    Raises:
        SchemaError: the name is invalid.

    >>> Skip("h.{l}.attn.bias")
    Skip("h.{l}.attn.bias")
    """

    def __init__(self, name: str) -> None:
        with _blaming("Skip"):
            self.name = Template(name)

    def arguments(self) -> list[str]:
        """The Python source of each argument."""
        return [quote(self.name.text)]


class Lora(Declared):
    """Declares an adapter, which an import leaves alone and an export merges into its kernel.

    Args:
        kernel: the path of the kernel, which a `Tensor` maps.
        a: the path of the first factor, whose last axis is the rank.
        b: the path of the second factor.
        scale: an export adds `scale * a @ b` to the kernel, in float32.

    Raises:
        SchemaError: a path or the scale is invalid.

    >>> Lora("model/{x}/kernel", a="model/{x}/lora/lora_a", b="model/{x}/lora/lora_b").scale
    1.0
    """

    def __init__(self, kernel: str, *, a: str, b: str, scale: float = 1.0) -> None:
        with _blaming(f"Lora({kernel!r}, ...)"):
            self.kernel, self.a, self.b = _path(kernel), _path(a), _path(b)
            if len({frozenset(x.variables) for x in (self.kernel, self.a, self.b)}) > 1:
                raise SchemaError("kernel, a and b need the same variables")
            if not isinstance(scale, int | float) or not math.isfinite(scale):
                raise SchemaError(f"scale is a finite number, not {scale!r}")
        self.scale = float(scale)

    def arguments(self) -> list[str]:
        """The Python source of each argument."""
        kernel, a, b = (quote(x.text) for x in (self.kernel, self.a, self.b))
        return [kernel, f"a={a}", f"b={b}", f"scale={self.scale!r}"]


Entry = Tensor | Skip | Lora | Add | Cast


def choose(mappings: Mapping[str, Sequence[Entry]], name: str | None) -> str:
    """The name of the mapping that is meant."""
    if not mappings:
        raise UsageError(
            'The schema has no mapping. Declare one in `Options(mappings={"hf": [...]})`; '
            "`schemagen map SOURCE --schema NAME` prints a draft."
        )
    if name is None and len(mappings) == 1:
        return next(iter(mappings))
    if not isinstance(name, str) or name not in mappings:
        problem = "several mappings" if name is None else f"no mapping {name!r}"
        raise UsageError(f"The schema has {problem}; choose from {', '.join(mappings)}.")
    return name


@contextlib.contextmanager
def _blaming(entry: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{entry}: {error}") from None


def _path(text: object, limits: Mapping[str, Sequence[str]] | None = None) -> Template:
    return Template(text.strip("/") if isinstance(text, str) else text, limits)


def _translation(key: str, given: object) -> dict[str, str]:
    if isinstance(given, list | tuple | range) and given[MAX_VALUES:]:
        raise SchemaError(f"{key}= has more than the limit of {MAX_VALUES:,} values")
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(x, x) for x in given] if isinstance(given, list | tuple | range) else []
    if not pairs or not all(isinstance(x, str | int) for pair in pairs for x in pair):
        raise SchemaError(f"{key}= takes a size, or a list or dict of strings, not {given!r}")
    translation = {str(named): str(placed) for named, placed in pairs}
    if len(set(translation.values())) < len(pairs):
        raise SchemaError(f"{key}= has a value twice")
    return translation


def _source(values: Mapping[str, str]) -> str:
    is_list = all(named == placed for named, placed in values.items())
    items = [quote(k) if is_list else f"{quote(k)}: {quote(v)}" for k, v in values.items()]
    text = ", ".join(items)
    if len(text) > _SHORT:
        text = "".join(f"\n    {item}," for item in items) + "\n"
    return f"[{text}]" if is_list else f"{{{text}}}"
