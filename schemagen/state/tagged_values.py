"""Turns a loader's `state_dict` into tagged JSON and back. `core.tagged` describes that form."""

import base64
import json
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from schemagen.arrays import encodings
from schemagen.checkpoint.tagged import KEY_IMPLEMENTATIONS
from schemagen.errors import UsageError, summarize
from schemagen.fields import MAX_DEPTH
from schemagen.plan import dtypes
from schemagen.state.json_values import plain_scalar

MAX_BYTES = 16 * 2**20  # Of one state. Every reader of a step parses its manifest.
_BYTES_PER_ITEM = 8


class TaggedCopy:
    """Refuses what only a pickle could hold.

    Attributes:
        value: the copy, as tagged JSON.
        lost_types: a line for each part that has lost its class, as a Counter does.
    """

    def __init__(self, value: Any, where: str) -> None:
        self.lost_types: list[str] = []
        self._name = where
        self._size = 0
        self.value = self._copy(value, where, depth=0)

    def _copy(self, value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"{where[:60]}... is nested more than {MAX_DEPTH} deep.")
        self._count(_BYTES_PER_ITEM)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            self._count(len(value))
            self._note_class(value, str, where)
            return json.loads(json.dumps(value))
        if isinstance(value, bytes | bytearray):
            self._count(len(value))
            self._note_class(value, bytes, where)
            return {"bytes": base64.b64encode(value).decode()}
        if hasattr(value, "__array__"):
            return self._copy_array(value, where)
        if isinstance(value, int | float):
            number = plain_scalar(value, where)
            self._note_class(value, type(number), where)
            return number
        return self._copy_container(value, where, depth)

    def _copy_container(self, value: Any, where: str, depth: int) -> Any:
        if isinstance(value, Mapping):
            self._note_class(value, dict, where)
            pairs = []
            for key, item in value.items():
                copied_key = self._copy(key, f"a key of {where}", depth + 1)
                pairs.append([copied_key, self._copy(item, f"{where}[{key!r}]", depth + 1)])
            return {"dict": pairs}
        if isinstance(value, list):
            self._note_class(value, list, where)
            return self._copy_items(value, where, depth)
        if isinstance(value, tuple):
            self._note_class(value, tuple, where)
            return {"tuple": self._copy_items(value, where, depth)}
        if isinstance(value, set | frozenset):
            plain = set if isinstance(value, set) else frozenset
            self._note_class(value, plain, where)
            # Sorted, so that equal sets are stored alike under any hash seed.
            return {plain.__name__: sorted(self._copy_items(value, where, depth), key=json.dumps)}
        raise UsageError(
            f"{where} is a {type(value).__name__}, which cannot be stored, since nothing is "
            "pickled. A `state_dict` is made of dicts, lists, tuples, sets, arrays, bytes, "
            "strings, numbers and None."
        )

    def _copy_items(self, items: Iterable[Any], where: str, depth: int) -> list[Any]:
        copies = []
        for index, item in enumerate(items):
            copies.append(self._copy(item, f"{where}[{index}]", depth + 1))
        return copies

    def _copy_array(self, value: Any, where: str) -> Any:
        try:
            array = np.asarray(encodings.plain(value) if isinstance(value, jax.Array) else value)
        except (RuntimeError, TypeError, ValueError) as error:
            raise UsageError(f"{where} cannot be read as an array. {summarize(error)}") from error
        tag, shape, dtype = "numpy", array.shape, array.dtype.name
        if isinstance(value, jax.Array):
            tag, shape, dtype = "jax", value.shape, str(value.dtype)
        elif isinstance(value, np.generic):
            tag = "scalar"
        elif isinstance(value, np.ndarray):
            self._note_class(value, np.ndarray, where)
        if dtype not in dtypes.BITS and dtype not in KEY_IMPLEMENTATIONS:
            raise UsageError(f"{where} is an array of {dtype}, not of numbers. Make it a list.")
        self._count(array.nbytes)
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        data = base64.b64encode(native.tobytes()).decode()
        return {tag: {"dtype": dtype, "shape": list(shape), "data": data}}

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > MAX_BYTES:
            raise UsageError(
                f"{self._name} is larger than the limit of {MAX_BYTES >> 20} MiB. Put its large "
                "arrays in the state."
            )

    def _note_class(self, value: Any, plain: type, where: str) -> None:
        if type(value) is not plain and not isinstance(value, np.generic):
            self.lost_types.append(
                f"{where} is a {type(value).__name__}, and will come back as a plain "
                f"{plain.__name__}"
            )


def decode(node: Any) -> Any:
    """The value of tagged JSON that has been validated."""
    if isinstance(node, list):
        return [decode(item) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, body)] = node.items()
    match tag:
        case "dict":
            return {decode(key): decode(item) for key, item in body}
        case "tuple":
            return tuple(decode(body))
        case "set":
            return set(decode(body))
        case "frozenset":
            return frozenset(decode(body))
        case "bytes":
            return base64.b64decode(body)
        case _:
            return _decode_array(tag, body)


def _decode_array(tag: str, body: Mapping[str, Any]) -> Any:
    shape, dtype = tuple(body["shape"]), body["dtype"]
    implementation = KEY_IMPLEMENTATIONS.get(dtype)
    if implementation:
        shape, dtype = dtypes.raw_form(shape, dtype)
    data = base64.b64decode(body["data"])
    array = np.frombuffer(data, encodings.numpy_dtype(dtype)).reshape(shape).copy()
    if tag == "scalar":
        return array[()]
    if tag == "numpy":
        return array
    if implementation:
        return jax.random.wrap_key_data(jax.numpy.asarray(array), impl=implementation)
    return jax.numpy.asarray(array)
