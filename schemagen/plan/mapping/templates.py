"""Names and paths with `{x}` in them."""

import re
from collections.abc import Iterable, Mapping

from schemagen.errors import SchemaError

VARIABLE = re.compile(r"\{([A-Za-z][A-Za-z0-9_]*)\}")
_ANY_VALUE = "[A-Za-z0-9_]+"
_MAX_VARIABLES = 8


class Template:
    def __init__(self, text: object, limits: Mapping[str, Iterable[str]] | None = None) -> None:
        """`limits` lists, for some variables, the only values that they may take."""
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
        """The value of each variable, if `text` fits."""
        found = self._expression.fullmatch(text)
        if found is None:
            return None
        return found.groupdict()

    def fill(self, values: Mapping[str, str]) -> str:
        return VARIABLE.sub(lambda found: values[found[1]], self.text)

    @property
    def outline(self) -> str:
        """The same for two templates that differ only in what they call their variables."""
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
