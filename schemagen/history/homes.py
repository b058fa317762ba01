"""Where another writer's code expects each part of a step. Later steps put it there again."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

METRICS = "metrics"  # The item in which Orbax keeps them.

Kind = Literal[
    "custom",  # A key of the step's `custom_metadata`.
    "json",  # An item with one JSON file.
    "plain",  # An Orbax tree of nothing but numbers and strings.
    "other",  # An item of the state, or one whose files an extra writes itself.
]


class Home(NamedTuple):
    kind: Kind
    handler: str = ""  # Orbax's name for what reads the item. It is only copied, never imported.
    file: str = ""


Homes = Mapping[str, Home]
