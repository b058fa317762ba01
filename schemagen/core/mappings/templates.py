"""Names and paths with `{x}` in them."""

import re
from collections.abc import Iterable, Mapping

from schemagen.core.errors import SchemaError

VARIABLE = re.compile(r"\{([A-Za-z][A-Za-z0-9_]*)\}")
_MAX_VARIABLES = 8


class Template:
    def __init__(self, text: object, limits: Mapping[str, Iterable[str]] | None = None) -> None:
        if not isinstance(text, str) or not text:
            raise SchemaError(f'a name or path is a string such as "h.{{l}}.bias", not {text!r}')
        self.text = text
        pieces = VARIABLE.split(text)
        literals, names = pieces[::2], pieces[1::2]
        self.variables = tuple(dict.fromkeys(names))
        if set("{}") & set("".join(literals)):
            raise SchemaError(f"{text!r} has a brace that is no variable; write one as {{layer}}")
        if len(names) > _MAX_VARIABLES:
            raise SchemaError(f"{text!r} has more than {_MAX_VARIABLES} variables")
        expression = re.escape(literals[0])
        for number, (name, literal) in enumerate(zip(names, literals[1:], strict=True)):
            values = "|".join(map(re.escape, (limits or {}).get(name, ()))) or "[A-Za-z0-9_]+"
            group = f"(?P={name})" if name in names[:number] else f"(?P<{name}>{values})"
            expression += group + re.escape(literal)
        self._expression = re.compile(expression)

    def match(self, text: str) -> dict[str, str] | None:
        found = self._expression.fullmatch(text)
        return found.groupdict() if found else None

    def fill(self, values: Mapping[str, str]) -> str:
        return VARIABLE.sub(lambda found: values[found[1]], self.text)

    @property
    def outline(self) -> str:
        """The same for two templates that differ only in what they call their variables."""
        return VARIABLE.sub("{}", self.text)
