"""Tagged JSON: the stored form of extras, which hold more than JSON can. Nothing is pickled.

None, bools, numbers, strings and lists stand for themselves. Anything else is an object with one
key, its tag:

    {"tuple": [...]}, {"set": [...]}, {"frozenset": [...]}
    {"dict": [[key, value], ...]}
    {"bytes": "base64"}
    {"numpy": ARRAY}, {"jax": ARRAY}, {"scalar": ARRAY}

An ARRAY has a "dtype", a "shape", and its "data" in base64. Only arrays import NumPy and JAX.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from schemagen.errors import UsageError, summarize
from schemagen.fields import MAX_DEPTH, MAX_INTEGER_BITS
from schemagen.plan import dtypes

KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
MAX_BYTES = 16 * 2**20  # Of one iterator's state. Every reader of a step parses its manifest.

_BYTES_PER_ITEM = 8
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclass(frozen=True)
class Extra:
    """One named extra: a single state that all hosts share, or one for each host."""

    kind: str  # "value", "iterator", or "loader" for an iterator that has a `state_dict`.
    states: list[Any]  # As tagged JSON.
    per_host: bool

    def readable(self) -> Any:
        """As commands show it. It is a list if each of several hosts has its own state."""
        states = readable(self.states)
        return states[0] if len(states) == 1 else states


class TaggedCopy:
    """Refuses what only a pickle could hold.

    Attributes:
        value: the copy, as tagged JSON.
        lost_types: a line for each part that has lost its class, as a Counter does.
    """

    def __init__(self, value: Any, where: str, max_bytes: int = MAX_BYTES) -> None:
        self.lost_types: list[str] = []
        self._name = where
        self._max_bytes = max_bytes
        self._size = 0
        self.value = self._copy(value, where, depth=0)

    def _copy(self, value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"{where[:60]}... is nested more than {MAX_DEPTH} deep.")
        self._count(_BYTES_PER_ITEM + (len(value) if isinstance(value, str | bytes) else 0))
        if isinstance(value, bytes | bytearray):
            self._note_class(value, bytes, where)
            return {"bytes": base64.b64encode(value).decode()}
        if hasattr(value, "__array__") and not isinstance(value, str):
            return self._copy_array(value, where)
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise UsageError(f"{where} is an integer of more than {MAX_INTEGER_BITS:,} bits.")
        if value is None or isinstance(value, str | int | float):
            plain = json.loads(json.dumps(value))
            self._note_class(value, type(plain), where)
            return plain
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
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                self._note_class(value, kind, where)
                items = self._copy_items(value, where, depth)
                # Sorted, so that equal sets are stored alike under any hash seed.
                return {tag: items if kind is tuple else sorted(items, key=json.dumps)}
        mend = ""
        if isinstance(value, Iterator):
            mend = (
                "Pass the loader that it came from, or skip `restored.number` batches at a resume. "
            )
        raise UsageError(
            f"{where} is a {type(value).__name__}, which cannot be stored, since nothing is "
            f"pickled. {mend}An extra is made of dicts, lists, tuples, sets, arrays, bytes, "
            "strings, numbers and None, or has `get_state` and `set_state`, or `state_dict` and "
            "`load_state_dict`."
        )

    def _copy_items(self, items: Iterable[Any], where: str, depth: int) -> list[Any]:
        return [
            self._copy(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(items)
        ]

    def _copy_array(self, value: Any, where: str) -> Any:
        import jax
        import numpy as np

        from schemagen.arrays import encodings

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
        if self._size > self._max_bytes:
            raise UsageError(
                f"{self._name} is larger than the limit of {self._max_bytes >> 20} MiB. Put its "
                "large arrays in the state."
            )

    def _note_class(self, value: Any, plain: type, where: str) -> None:
        if type(value) is not plain and type(value).__module__ != "numpy":
            self.lost_types.append(
                f"{where} is a {type(value).__name__}, and will come back as a plain "
                f"{plain.__name__}"
            )


def decode(node: Any) -> Any:
    """Raises ValueError for what no `TaggedCopy` has made."""
    try:
        return _decode(node)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
        raise ValueError(summarize(error)) from None


def _decode(node: Any) -> Any:
    if isinstance(node, list):
        return [_decode(item) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, body)] = node.items()
    match tag, body:
        case "dict", list():
            return {_decode(key): _decode(item) for key, item in body}
        case "bytes", str():
            return base64.b64decode(body, validate=True)
        case "numpy" | "jax" | "scalar", dict():
            return _decode_array(tag, body)
        case _, list():
            return _SEQUENCES[tag](_decode(body))
    raise ValueError(f"the tag {tag[:40]!r} has no such body")


def _decode_array(tag: str, body: Mapping[str, Any]) -> Any:
    import jax
    import numpy as np

    from schemagen.arrays import encodings

    shape, dtype = tuple(body["shape"]), body["dtype"]
    implementation = KEY_IMPLEMENTATIONS.get(dtype)
    if implementation:
        shape, dtype = dtypes.raw_form(shape, dtype)
    if dtype not in dtypes.BITS or min(shape, default=0) < 0 or (tag == "scalar" and shape):
        raise ValueError("an array has an unknown dtype, or an impossible shape")
    data = base64.b64decode(body["data"], validate=True)
    array = np.frombuffer(data, encodings.numpy_dtype(dtype)).reshape(shape).copy()
    if tag == "scalar":
        return array[()]
    if tag == "numpy":
        return array
    if implementation:
        return jax.random.wrap_key_data(jax.numpy.asarray(array), impl=implementation)
    return jax.numpy.asarray(array)


def readable(node: Any) -> Any:
    """For people: a dict whose keys are strings becomes a plain object, and other tags stay."""
    match node:
        case {"dict": list(pairs)} if all(map(_has_text_key, pairs)):
            return {key: readable(value) for key, value in pairs}
        case dict():
            return {tag: readable(body) for tag, body in node.items()}
        case list():
            return [readable(item) for item in node]
    return node


def _has_text_key(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)
