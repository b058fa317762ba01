"""Groups tensors or leaves into families, each of which one line of a mapping can cover."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from schemagen.plan.dtypes import Shape
from schemagen.plan.mappings import Template
from schemagen.plan.paths import is_index

VARIABLES = "lmn"
_NUMBERED_MODULE = re.compile(r"(.+_)([0-9]{1,18})")  # As Linen names layers: "layers_3".


class Family(NamedTuple):
    """Arrays of one shape and dtype, whose names differ only in the numbers of their layers."""

    text: str  # Such as "h.{l}.bias".
    shape: Shape
    dtype: str
    numbers: tuple[tuple[str, ...], ...]  # Each variable's values. Every combination exists.

    @property
    def variables(self) -> list[str]:
        """The names of the variables in `text`, in order."""
        return list(VARIABLES[: len(self.numbers)])

    @property
    def size(self) -> int:
        """The number of elements in all the members together."""
        return math.prod(self.shape) * math.prod(map(len, self.numbers))

    def names(self) -> list[str]:
        """Returns the name of every member."""
        template = Template(self.text)
        names = []
        for numbers in itertools.product(*self.numbers):
            names.append(template.fill(dict(zip(self.variables, numbers, strict=True))))
        return names

    def pieces(self) -> list["Family"]:
        """Splits the family into one family for each value of its last variable."""
        variable = "{" + self.variables[-1] + "}"
        return [
            self._replace(text=self.text.replace(variable, number), numbers=self.numbers[:-1])
            for number in self.numbers[-1]
        ]


class Member(NamedTuple):
    """The name, shape and dtype of a tensor or a leaf."""

    name: str
    shape: Shape
    dtype: str


class _Number(NamedTuple):
    """A number in a name. In `before` and `after`, "#" stands for each number."""

    position: int
    stem: str  # What precedes the number in its own segment.
    value: str
    before: str
    after: str


class _Numbered(NamedTuple):
    """A member, with the numbers in its name."""

    member: Member
    numbers: Sequence[_Number]  # Those that count layers.


def generalize(text: str, separator: str) -> str:
    """Puts variables in place of the first few numbers: "h.0.bias" becomes "h.{l}.bias"."""
    unused = list(VARIABLES)
    keys = []
    for key in re.sub("[{}]", "_", text).split(separator):
        if unused and is_index(key):
            key = "{" + unused.pop(0) + "}"
        keys.append(key)
    return separator.join(keys)


def can_be_written(name: str) -> bool:
    """Returns whether an entry can hold a name. A brace there always marks a variable."""
    return bool(name) and "{" not in name and "}" not in name


def gather(members: Sequence[Member], separator: str) -> list[Family]:
    """Groups the members into families, so that each is in exactly one.

    "h.0.bias" and "h.1.bias" form "h.{l}.bias". If their shapes differ, each is its own family.
    """
    numbered = [_Numbered(member, _numbers_in(member.name, separator)) for member in members]
    layer_lists = _layer_lists(numbered)
    groups = defaultdict(list)
    for member, numbers in numbered:
        counters = [number for number in numbers if number.before in layer_lists]
        item = _Numbered(member, counters[: len(VARIABLES)])
        groups[_template(item, separator)].append(item)

    families = []
    for group in groups.values():
        families += _regular_families(group, separator)
    return families


def _numbers_in(name: str, separator: str) -> list[_Number]:
    segments = name.split(separator)
    outline = list(segments)
    found = []
    for position, segment in enumerate(segments):
        module = _NUMBERED_MODULE.fullmatch(segment)
        has_submodules = position < len(segments) - 2
        if is_index(segment):
            found.append((position, "", segment))
            outline[position] = "#"
        elif module and has_submodules:
            found.append((position, module[1], module[2]))
            outline[position] = module[1] + "#"

    numbers = []
    for position, stem, value in found:
        before = separator.join(outline[: position + 1])
        after = separator.join(outline[position + 1 :])
        numbers.append(_Number(position, stem, value, before, after))
    return numbers


def _layer_lists(numbered: Sequence[_Numbered]) -> set[str]:
    """Returns the prefixes of the numbered lists whose items resemble each other, as layers do.

    In T5's "block.2.layer.1", the blocks do. The layers of a block are attention and then an MLP,
    so their number is just part of the name.
    """
    contents: dict[str, dict[int, set[object]]] = defaultdict(lambda: defaultdict(set))
    for member, numbers in numbered:
        for number in numbers:
            contents[number.before][int(number.value)].add((number.after, member.shape))

    lists = set()
    for name, items in contents.items():
        if name.endswith("_#") and name.count("#") > 1 and len(items) == 2:
            continue  # Not layers, but the two attentions that Linen numbers in a decoder's layer.
        for first, second in itertools.pairwise(sorted(items)):
            shared = items[first] & items[second]
            if 2 * len(shared) >= len(items[first] | items[second]):
                lists.add(name)
    return lists


def _template(item: _Numbered, separator: str) -> str:
    segments = item.member.name.split(separator)
    for number, variable in zip(item.numbers, VARIABLES, strict=False):
        segments[number.position] = number.stem + "{" + variable + "}"
    return separator.join(segments)


def _regular_families(group: Sequence[_Numbered], separator: str) -> list[Family]:
    """Splits a group by one number after another, until each part is a family."""
    first = group[0]
    values = []
    for place in range(len(first.numbers)):
        distinct = {item.numbers[place].value for item in group}
        if len(distinct) == 1:
            return _spell_out(group, place, separator)
        values.append(tuple(sorted(distinct, key=int)))

    forms = {(item.member.shape, item.member.dtype) for item in group}
    if len(forms) > 1 or len(group) != math.prod(map(len, values)):
        return _spell_out(group, 0, separator)
    text = _template(first, separator)
    return [Family(text, first.member.shape, first.member.dtype, tuple(values))]


def _spell_out(group: Sequence[_Numbered], place: int, separator: str) -> list[Family]:
    """Splits a group by its number at `place`, which becomes a fixed part of each name."""
    parts = defaultdict(list)
    for member, numbers in group:
        others = [*numbers[:place], *numbers[place + 1 :]]
        parts[numbers[place].value].append(_Numbered(member, others))
    families = []
    for part in parts.values():
        families += _regular_families(part, separator)
    return families
