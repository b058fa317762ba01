"""The entries of a mapping between leaves and published tensors, as a schema declares them.

Names are templates with `{x}` in them. Axes are patterns in einops' notation, which are solved from
a leaf's shape alone, so that `lint` needs no file. The `weights` package applies the entries.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from schemagen.errors import SchemaError, UsageError, did_you_mean
from schemagen.plan.dtypes import MAX_AXES, Shape
from schemagen.plan.edits import Add, Cast
from schemagen.plan.paths import Path, parse_pattern, quote

VARIABLE = re.compile(r"\{([A-Za-z][A-Za-z0-9_]*)\}")
_ANY_VALUE = "[A-Za-z0-9_]+"
_MAX_VARIABLES = 8


class Template:
    """A tensor's name or a leaf's path with variables in it, such as `h.{l}.bias`."""

    def __init__(self, text: object, limits: Mapping[str, Iterable[str]] | None = None) -> None:
        """Parses `text`. `limits` lists, for some variables, the only values that they may take."""
        if not isinstance(text, str) or not text:
            raise SchemaError(f'a name or path is a string such as "h.{{l}}.bias", not {text!r}')
        outside_variables = VARIABLE.sub("", text)
        if "{" in outside_variables or "}" in outside_variables:
            raise SchemaError(f"{text!r} has a brace that is no variable; write one as {{layer}}")
        names = VARIABLE.findall(text)
        if len(names) > _MAX_VARIABLES:
            raise SchemaError(f"{text!r} has more than {_MAX_VARIABLES} variables")
        self.text = text
        self.variables: tuple[str, ...] = tuple(dict.fromkeys(names))
        self._expression = _compile(text, limits or {})

    def match(self, text: str) -> dict[str, str] | None:
        """Returns the value of each variable in `text`, or None if `text` does not match."""
        found = self._expression.fullmatch(text)
        if found is None:
            return None
        return found.groupdict()

    def fill(self, values: Mapping[str, str]) -> str:
        """Returns the text with each variable replaced by its value."""
        return VARIABLE.sub(lambda found: values[found[1]], self.text)

    @property
    def outline(self) -> str:
        """The text with `{}` for each variable, so that templates compare without those names."""
        return VARIABLE.sub("{}", self.text)


def _compile(text: str, limits: Mapping[str, Iterable[str]]) -> re.Pattern[str]:
    expression = ""
    seen = set()
    position = 0
    for found in VARIABLE.finditer(text):
        expression += re.escape(text[position : found.start()])
        position = found.end()
        name = found[1]
        if name in seen:  # It must have the same value again.
            expression += f"(?P={name})"
            continue
        seen.add(name)
        listed = "|".join(map(re.escape, limits.get(name, ())))
        expression += f"(?P<{name}>{listed or _ANY_VALUE})"
    return re.compile(expression + re.escape(text[position:]))


# For each axis of an array, the named axes that make it up. An axis written as `1` has none.
Side = tuple[tuple[str, ...], ...]

_REST = "..."
_TOKEN = re.compile(r"\(([^()]*)\)|([^\s()]+)")


class MisfitError(Exception):
    """An error that says why a pattern does not fit a shape."""


class Pattern(NamedTuple):
    """A parsed einops pattern, which rearranges a tensor's axes into a leaf's."""

    left: Side  # The tensor.
    right: Side  # The leaf.

    def for_rank(self, rank: int) -> "Pattern":
        """Returns the pattern with `...` expanded for a leaf that has `rank` axes."""
        has_rest = (_REST,) in self.right
        named = len(self.right) - self.right.count((_REST,))
        if rank < named or (rank > named and not has_rest):
            raise MisfitError(f"the pattern gives {named} axes, and the leaf has {rank}")
        rest = tuple((f"...{number}",) for number in range(rank - named))
        return Pattern(_replace_rest(self.left, rest), _replace_rest(self.right, rest))

    def solve(self, shape: Shape, given: Mapping[str, int]) -> dict[str, int]:
        """Returns the size of each axis on the right, from the leaf's shape and `given` sizes.

        With `i (h d)` on the right, the shape (8, 12) and h=3 give i=8, h=3 and d=4.
        """
        sizes: dict[str, int] = {}
        for group, size in zip(self.right, shape, strict=True):
            known = math.prod(given.get(axis, 1) for axis in group)
            unknown = [axis for axis in group if axis not in given]
            if len(unknown) > 1:
                raise MisfitError(
                    f"the shape cannot tell {unknown[0]} from {unknown[1]}; give one as a keyword, "
                    f"such as {unknown[0]}=2"
                )
            if unknown and size % known != 0:
                raise MisfitError(
                    f"({' '.join(group)}) is {size} in the leaf, not a multiple of {known}"
                )
            if not unknown and size != known:
                raise MisfitError(f"({' '.join(group)}) is {size} in the leaf, not {known}")
            for axis in group:
                sizes[axis] = given.get(axis, size // known)
        return sizes


def _replace_rest(side: Side, rest: Side) -> Side:
    if (_REST,) not in side:
        return side
    position = side.index((_REST,))
    return side[:position] + rest + side[position + 1 :]


def axes_of(side: Side) -> list[str]:
    """Returns the names of all the axes on one side of a pattern, in order."""
    return list(itertools.chain.from_iterable(side))


def _parse_axes(text: object, split: Sequence[str], stacked: Sequence[str]) -> Pattern:
    """Parses a pattern. `split` axes may be on its left only, and `stacked` on its right only."""
    if not isinstance(text, str) or text.count("->") != 1:
        raise SchemaError(f'a pattern reads like "o i -> i o", not {text!r}')
    left_text, right_text = text.split("->")
    pattern = Pattern(_parse_side(left_text), _parse_side(right_text))
    left = axes_of(pattern.left)
    right = axes_of(pattern.right)

    _check_axes("left", left, allowed=[*right, *split])
    for variable in split:
        if variable not in left or variable in right:
            raise SchemaError(
                f"{{{variable}}} is only in the path, so the pattern needs the axis {variable} "
                f'on its left alone, as in "{variable} ... -> ..."'
            )
    _check_axes("right", right, allowed=[*left, *stacked])
    for variable in stacked:
        if variable not in right or variable in left:
            raise SchemaError(
                f"{{{variable}}} is only in the name, so the pattern needs the axis {variable} "
                f'on its right alone, as in "... -> {variable} ..."'
            )
    return pattern


def _check_axes(side: str, axes: Sequence[str], allowed: Sequence[str]) -> None:
    for axis in axes:
        if axes.count(axis) > 1:
            raise SchemaError(f"the pattern has {axis} twice on its {side}")
        if axis not in allowed:
            raise SchemaError(f"the pattern has {axis} only on its {side}")


def _parse_side(text: str) -> Side:
    if _TOKEN.sub("", text).strip():
        raise SchemaError("the pattern's parentheses are nested, or not closed")
    groups = []
    for inner, single in _TOKEN.findall(text):
        group = tuple(axis for axis in (inner or single).split() if axis != "1")
        for axis in group:
            if not axis.isidentifier() and single != _REST:
                raise SchemaError(
                    f"{axis!r} cannot be an axis here; name it, and give its size as a keyword"
                )
        groups.append(group)
    side = tuple(groups)
    if len(side) > MAX_AXES or len(axes_of(side)) > MAX_AXES:
        raise SchemaError(f"the pattern has more than the limit of {MAX_AXES} axes on one side")
    return side


MAX_VALUES = 100_000  # The most values of one variable, and the most tensors in one stack.
_SHORT = 60  # A longer list gets one line for each value in generated code.


class Declared:
    """The base of `Tensor`, `Skip`, `Lora`, `Pad` and `Convert`."""

    def arguments(self) -> list[str]:
        """Returns the Python source of each argument."""
        raise NotImplementedError

    def __repr__(self) -> str:
        text = ", ".join(self.arguments())
        # A long list has a line for each value. Here they all go on one.
        text = text.replace(",\n    ", ", ").replace(",\n", "").replace("\n    ", "")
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
        self.sizes: dict[str, int] = {}
        # For each limited variable, from its values in the name to those in the path.
        self.values: dict[str, dict[str, str]] = {}
        with _blaming(f"Tensor({name!r}, ...)"):
            for key, given in axes.items():
                if isinstance(given, int):
                    self.sizes[key] = given
                else:
                    self.values[key] = _translation(key, given)
            path_values = {key: list(values.values()) for key, values in self.values.items()}
            self.name = Template(name, self.values)
            self.path = _path(path, path_values)
            self.stacked = _variables_only_in(self.name, self.path)
            self.split = _variables_only_in(self.path, self.name)

            self._given_pattern = pattern
            if pattern is None:
                pattern = "... -> ..."
            self.pattern = _parse_axes(pattern, self.split, self.stacked)
            self._check_keywords()

    def _check_keywords(self) -> None:
        axes = {*axes_of(self.pattern.left), *axes_of(self.pattern.right)}
        for key, size in self.sizes.items():
            if key not in axes or isinstance(size, bool) or size < 1:
                hint = did_you_mean(key, axes - {key})
                raise SchemaError(f"{key}={size} is not the size of an axis{hint}")
        for key in self.values:
            if key not in self.name.variables and key not in self.path.variables:
                raise SchemaError(f"{key}= lists values, but neither name nor path has {{{key}}}")

    def arguments(self) -> list[str]:
        """Returns the Python source of each argument."""
        arguments = [quote(self.name.text), quote(self.path.text)]
        if self._given_pattern:
            arguments.append(quote(self._given_pattern))
        for key, values in self.values.items():
            arguments.append(f"{key}={_source(values)}")
        for key, size in self.sizes.items():
            arguments.append(f"{key}={size}")
        return arguments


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
        """Returns the Python source of each argument."""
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
            self.kernel = _path(kernel)
            self.a = _path(a)
            self.b = _path(b)
            if not set(self.kernel.variables) == set(self.a.variables) == set(self.b.variables):
                raise SchemaError("kernel, a and b need the same variables")
            if not isinstance(scale, int | float) or not math.isfinite(scale):
                raise SchemaError(f"scale is a finite number, not {scale!r}")
        self.scale = float(scale)

    def arguments(self) -> list[str]:
        """Returns the Python source of each argument."""
        return [
            quote(self.kernel.text),
            f"a={quote(self.a.text)}",
            f"b={quote(self.b.text)}",
            f"scale={self.scale!r}",
        ]


class Pad(Declared):
    """Says that some leaves are larger than their tensors, as with a padded vocabulary.

    The tensor fills the start of the axis. The rest keeps its initial value, and is not exported.

    Args:
        path: the prefix of the leaves, in which `{x}` matches anything within one key.
        size: how many entries the tensor has on that axis.
        axis: the axis of the leaf. A negative one counts from the end.

    Raises:
        SchemaError: an argument is invalid.

    >>> Pad("model/embed/embedding", 50257)
    Pad("model/embed/embedding", 50257, axis=0)
    """

    def __init__(self, path: str, size: int, axis: int = 0) -> None:
        with _blaming(f"Pad({path!r}, ...)"):
            self.path = _path(path)
            self.prefix = as_prefix(self.path.text)
            if type(size) is not int or size < 1:
                raise SchemaError(f"size is a whole number from 1 up, not {size!r}")
            if type(axis) is not int:
                raise SchemaError(f"axis is a whole number, not {axis!r}")
        self.size = size
        self.axis = axis

    def arguments(self) -> list[str]:
        """Returns the Python source of each argument."""
        return [quote(self.path.text), str(self.size), f"axis={self.axis}"]


class Convert(Declared):
    """Says that some leaves hold other values than their tensors, such as `1 + w` for `w`.

    Each function takes a NumPy array in the layout of one whole leaf, without its padding, and
    returns one of the same shape. An import checks that `to_tensor` undoes `to_leaf`.

    Args:
        path: the prefix of the leaves, in which `{x}` matches anything within one key.
        to_leaf: the function that an import calls, as "module:function".
        to_tensor: the function that an export calls.

    Raises:
        SchemaError: an argument is invalid.

    >>> Convert("model/norm/scale", to_leaf="net:add_one", to_tensor="net:subtract_one").to_leaf
    'net:add_one'
    """

    def __init__(self, path: str, to_leaf: str, to_tensor: str) -> None:
        with _blaming(f"Convert({path!r}, ...)"):
            self.path = _path(path)
            self.prefix = as_prefix(self.path.text)
            self.to_leaf = _function_name("to_leaf", to_leaf)
            self.to_tensor = _function_name("to_tensor", to_tensor)

    def arguments(self) -> list[str]:
        """Returns the Python source of each argument."""
        return [
            quote(self.path.text),
            f"to_leaf={quote(self.to_leaf)}",
            f"to_tensor={quote(self.to_tensor)}",
        ]


Entry = Tensor | Skip | Lora | Pad | Convert | Add | Cast


def as_prefix(text: str) -> Path:
    """Parses a path prefix of a mapping, in which `{x}` stands for `*`."""
    return parse_pattern(VARIABLE.sub("*", text))


def no_mapping_error() -> UsageError:
    """Returns the error for a schema that needs a mapping and has none."""
    return UsageError(
        'The schema has no mapping. Declare one in `Options(mappings={"hf": [...]})`; '
        "`schemagen map SOURCE --schema NAME` prints a draft."
    )


def choose(mappings: Mapping[str, Sequence[Entry]], name: str | None) -> str:
    """Returns `name` if the schema has that mapping, or the only mapping's name for None."""
    if not mappings:
        raise no_mapping_error()
    names = list(mappings)
    if name is None:
        if len(names) > 1:
            raise UsageError(f"The schema has several mappings; choose from {', '.join(names)}.")
        return names[0]
    if name not in names:
        raise UsageError(f"The schema has no mapping {name!r}; choose from {', '.join(names)}.")
    return name


@contextlib.contextmanager
def _blaming(entry: str) -> Iterator[None]:
    """Puts the entry's name before the message of any SchemaError that the block raises."""
    try:
        yield
    except SchemaError as error:
        raise SchemaError(f"{entry}: {error}") from None


def _path(text: object, limits: Mapping[str, Sequence[str]] | None = None) -> Template:
    if isinstance(text, str):
        text = text.strip("/")
    return Template(text, limits)


def _function_name(keyword: str, name: object) -> str:
    if isinstance(name, str):
        module, _, function = name.partition(":")
        if all(part.isidentifier() for part in [*module.split("."), function]):
            return name
    raise SchemaError(f'{keyword} must read "module:function", not {name!r}')


def _variables_only_in(template: Template, other: Template) -> tuple[str, ...]:
    return tuple(name for name in template.variables if name not in other.variables)


def _translation(key: str, given: object) -> dict[str, str]:
    """Returns a dict from a variable's values in the tensor's name to its values in the path."""
    in_name: list[object] = []
    in_path: list[object] = []
    if isinstance(given, Mapping):
        in_name = list(given.keys())
        in_path = list(given.values())
    elif isinstance(given, list | tuple | range):
        if given[MAX_VALUES:]:  # `len` overflows on a huge range.
            raise SchemaError(f"{key}= has more than the limit of {MAX_VALUES:,} values")
        in_name = in_path = list(given)
    if not in_name or not all(isinstance(value, str | int) for value in in_name + in_path):
        raise SchemaError(f"{key}= takes a size, or a list or dict of strings, not {given!r}")
    translation = dict(zip(map(str, in_name), map(str, in_path), strict=True))
    if len(set(translation.values())) < len(in_name):
        raise SchemaError(f"{key}= has a value twice")
    return translation


def _source(values: Mapping[str, str]) -> str:
    """Returns a translation as Python source: a list if it changes no value, or else a dict."""
    if list(values.keys()) == list(values.values()):
        return "[" + _join([quote(value) for value in values]) + "]"
    items = [f"{quote(in_name)}: {quote(in_path)}" for in_name, in_path in values.items()]
    return "{" + _join(items) + "}"


def _join(items: Sequence[str]) -> str:
    line = ", ".join(items)
    if len(line) <= _SHORT:
        return line
    return "".join(f"\n    {item}," for item in items) + "\n"
