"""Tagged JSON: the stored form of a loader's `state_dict`, which holds more than JSON can.

None, bools, numbers, strings and lists stand for themselves. Anything else is an object with one
key, its tag:

    {"tuple": [...]}, {"set": [...]}, {"frozenset": [...]}
    {"dict": [[key, value], ...]}
    {"bytes": "base64"}
    {"numpy": ARRAY}, {"jax": ARRAY}, {"scalar": ARRAY}

An ARRAY has a "dtype", a "shape", and its "data" in base64.
"""

import base64
from typing import Any

from schemagen.fields import MAX_DEPTH, get_field
from schemagen.plan import dtypes

KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def validate(node: Any, depth: int = 0, *, hashable: bool = False) -> None:
    """Raises ValueError unless it decodes, to no more data than it holds itself."""
    if depth > MAX_DEPTH:
        raise ValueError(f"a loader's state is nested more than {MAX_DEPTH} deep")
    if node is None or isinstance(node, str | int | float):
        return
    match node:
        case list() if not hashable:
            _validate_items(node, depth, hashable=False)
        case dict() if len(node) == 1:
            [(tag, body)] = node.items()
            _validate_tagged(tag, body, depth, hashable)
        case _:
            raise ValueError("a loader's state is malformed")


def readable(node: Any) -> Any:
    """For people: a dict whose keys are strings becomes a plain object, and other tags stay."""
    match node:
        case {"dict": pairs} if all(isinstance(key, str) for key, _ in pairs):
            return {key: readable(value) for key, value in pairs}
        case dict():
            return {tag: readable(body) for tag, body in node.items()}
        case list():
            return [readable(item) for item in node]
        case _:
            return node


def _validate_tagged(tag: str, body: Any, depth: int, hashable: bool) -> None:
    if hashable and tag in ("set", "dict", "numpy", "jax"):
        raise ValueError("a loader's state has a key that cannot be hashed")
    match tag, body:
        case "tuple", list():
            _validate_items(body, depth, hashable)
        case "set" | "frozenset", list():
            _validate_items(body, depth, hashable=True)
        case "dict", list():
            for pair in body:
                if not isinstance(pair, list) or len(pair) != 2:
                    raise ValueError("a loader's state has a malformed dict")
                validate(pair[0], depth + 1, hashable=True)
                validate(pair[1], depth + 1)
        case "bytes", str():
            base64.b64decode(body, validate=True)
        case "numpy" | "jax" | "scalar", dict():
            _validate_array(tag, body)
        case _:
            raise ValueError("a loader's state is malformed")


def _validate_items(items: list[Any], depth: int, hashable: bool) -> None:
    for item in items:
        validate(item, depth + 1, hashable=hashable)


def _validate_array(tag: str, body: dict[str, Any]) -> None:
    dtype = get_field(body, "dtype", str)
    shape = tuple(get_field(body, "shape", list))
    is_key = tag == "jax" and dtype in KEY_IMPLEMENTATIONS
    if dtype not in dtypes.BITS and not is_key:
        raise ValueError(f"a loader's state has the unknown dtype {dtype[:40]!r}")
    max_axes = 0 if tag == "scalar" else dtypes.MAX_AXES - is_key
    has_sizes = all(type(size) is int and 0 <= size < 2**63 for size in shape)
    if len(shape) > max_axes or not has_sizes or dtypes.is_too_large(shape):
        raise ValueError("a loader's state has an array with a malformed shape")
    data = base64.b64decode(get_field(body, "data", str), validate=True)
    if len(data) != dtypes.byte_size(shape, dtype):
        raise ValueError("a loader's state has an array whose data does not fit its shape")
