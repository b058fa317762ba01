"""Parses untrusted JSON within limits, and checks it against the structure that it must have.

The checking is done by Pydantic's core, which imports in a fraction of Pydantic's own time.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from schemagen.errors import VersionError

MAX_BYTES = 128 * 2**20
MAX_INTEGER_BITS = 4096  # Python refuses to print a much longer one.
MAX_DEPTH = 100  # The limit for a path's keys, a shape's axes, and the nesting of an extra.

Json = dict[str, Any]

ANY = core_schema.any_schema()
BOOL = core_schema.bool_schema(strict=True)
INTEGER = core_schema.int_schema(strict=True)
NUMBER = core_schema.union_schema([INTEGER, core_schema.float_schema(strict=True)])
TEXT = core_schema.is_instance_schema(str)  # Not `str_schema`, which refuses lone surrogates.
list_of = core_schema.list_schema

_MERGE_MARKER = re.compile(r"^(<{7}|={7}|>{7})", re.MULTILINE)


def by_name(values: CoreSchema) -> CoreSchema:
    """Returns the schema of a JSON object with any keys, whose values all fit `values`."""
    return core_schema.dict_schema(TEXT, values)


def optional(schema: CoreSchema, default: Any = None) -> CoreSchema:
    """Returns the schema of a field that may be absent, or also null if its default is None."""
    if default is None:
        schema = core_schema.nullable_schema(schema)
    return core_schema.with_default_schema(schema, default=default)


def record(**fields: CoreSchema) -> CoreSchema:
    """Returns the schema of a JSON object with these fields. Any other field is ignored."""
    return core_schema.typed_dict_schema(
        {name: core_schema.typed_dict_field(schema) for name, schema in fields.items()}
    )


class Checker:
    """A validator of JSON documents against one schema."""

    def __init__(self, schema: CoreSchema) -> None:
        self._validator = SchemaValidator(schema)

    def check(self, document: object) -> Json:
        """Returns a valid document with its defaults filled in.

        Otherwise it raises a ValueError that names the field, and never shows its value.
        """
        try:
            checked: Json = self._validator.validate_python(document)
        except ValidationError as error:
            first, *_ = error.errors(include_input=False)
            place = "/".join(map(str, first["loc"]))
            raise ValueError(f"{place[:200]!r} is malformed. {first['msg']}") from None
        return checked


_HEADER = Checker(record(format=core_schema.int_schema(strict=True, ge=1)))


def check_format(document: Any, supported: int, origin: str) -> Json:
    """Returns a document as a dict, after checking that this release can read its `format`.

    It raises VersionError for a later format, and ValueError if the document has no valid one.
    """
    if not isinstance(document, Mapping):
        raise ValueError("it is no JSON object")
    found = _HEADER.check(document)["format"]
    if found > supported:
        raise VersionError(
            f"{origin} has format {found}, and this schemagen reads up to format {supported}. "
            "Upgrade schemagen."
        )
    return dict(document)


def parse_json(data: bytes) -> Any:
    """Parses JSON. Raises ValueError if it is invalid, too large or nested too deeply."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    text = data.decode("utf-8-sig")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        marker = _MERGE_MARKER.search(text)
        if marker is None:
            raise
        line = text.count("\n", 0, marker.start()) + 1
        raise ValueError(f"it has a merge conflict marker on line {line}") from None
