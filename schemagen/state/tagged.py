"""The stored forms of extras: tagged JSON, and folders that an extra writes itself.

None, bools, numbers, strings and lists stand for themselves. Anything else is an object with one
key, its tag:

    {"tuple": [...]}, {"set": [...]}, {"frozenset": [...]}
    {"dict": [[key, value], ...]}, and likewise "Counter" and "OrderedDict"
    {"defaultdict": ["list", DICT]}, {"deque": [maxlen, [...]]}
    {"bytes": "base64"}, {"bytearray": "base64"}
    {"numpy": ARRAY}, {"jax": ARRAY}, {"scalar": ARRAY}

An ARRAY has a "dtype", a "shape", and its "data" in base64. Only arrays import NumPy and JAX.
"""

import base64
import hashlib
import json
import pathlib
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from schemagen.errors import DamageError, UsageError, summarize
from schemagen.fields import MAX_DEPTH, MAX_INTEGER_BITS
from schemagen.plan import dtypes
from schemagen.storage import names
from schemagen.storage.files import StoragePath

KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
# The limit on one loader's state. It lies in the manifest, which every reader must parse.
MAX_BYTES = 16 * 2**20

_BYTES_PER_ITEM = 8
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "Counter": Counter, "OrderedDict": OrderedDict}
_BYTES = {"bytes": bytes, "bytearray": bytearray}
_DEFAULTS = {str(kind and kind.__name__): kind for kind in (None, int, float, list, set, dict)}


@dataclass(frozen=True)
class StoredExtra:
    """One extra as a manifest stores it: a single state for all hosts, or one for each host."""

    kind: str  # "value", "iterator", "loader" (it has a `state_dict`), or "item" (it has files).
    states: list[Any]  # As tagged JSON. An "item" has a dict of its files' checksums here.
    per_host: bool

    def readable(self) -> Any:
        """Returns the state as commands show it: a list if several hosts each have their own."""
        states = readable(self.states)
        return states[0] if len(states) == 1 else states


def carried(extras: Mapping[str, StoredExtra]) -> dict[str, Any]:
    """Returns the extras that the next checkpoint inherits, unless its save passes new ones.

    Only plain values are inherited. The name of any other extra maps to None.
    """
    return {name: vars(extra) if extra.kind == "value" else None for name, extra in extras.items()}


class TaggedCopy:
    """A deep copy of a value as tagged JSON.

    Nothing is pickled, so a value that would not come back with its type raises `UsageError`.

    Attributes:
        value: the copy, as tagged JSON.
    """

    def __init__(self, value: Any, where: str, max_bytes: int = MAX_BYTES) -> None:
        self._name = where
        self._max_bytes = max_bytes
        self._size = 0
        self.value = self._copy(value, where, depth=0)

    def _copy(self, value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise UsageError(f"{where[:60]}... is nested more than {MAX_DEPTH} deep.")
        self._count(_BYTES_PER_ITEM + (len(value) if isinstance(value, str | bytes) else 0))
        if type(value) in _BYTES.values():
            return {type(value).__name__: base64.b64encode(value).decode()}
        if hasattr(value, "__array__") and not isinstance(value, str):
            return self._copy_array(value, where)
        if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise UsageError(f"{where} is an integer of more than {MAX_INTEGER_BITS:,} bits.")
        if value is None or type(value) in (str, bool, int, float) or _is_numpy_text(value):
            return json.loads(json.dumps(value))
        return self._copy_container(value, where, depth)

    def _copy_container(self, value: Any, where: str, depth: int) -> Any:
        kind = type(value)
        if kind in _MAPPINGS.values():
            return {kind.__name__: self._copy_pairs(value, where, depth)}
        if kind is defaultdict and value.default_factory in _DEFAULTS.values():
            default = getattr(value.default_factory, "__name__", "None")
            return {"defaultdict": [default, {"dict": self._copy_pairs(value, where, depth)}]}
        if kind is deque:
            return {"deque": [value.maxlen, self._copy_items(value, where, depth)]}
        if kind is list:
            return self._copy_items(value, where, depth)
        if kind in _SEQUENCES.values():
            items = self._copy_items(value, where, depth)
            # Sorted, so that equal sets are stored alike under any hash seed.
            return {kind.__name__: items if kind is tuple else sorted(items, key=json.dumps)}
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

    def _copy_pairs(self, value: Mapping[Any, Any], where: str, depth: int) -> list[Any]:
        pairs = []
        for key, item in value.items():
            copied_key = self._copy(key, f"a key of {where}", depth + 1)
            pairs.append([copied_key, self._copy(item, f"{where}[{key!r}]", depth + 1)])
        return pairs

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
        elif isinstance(value, np.ma.MaskedArray):
            raise UsageError(f"{where} is a masked array. Pass its data and its mask.")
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


def _is_numpy_text(value: Any) -> bool:
    return isinstance(value, str) and type(value).__module__ == "numpy"


def decode(node: Any) -> Any:
    """Converts tagged JSON back to its value, and raises ValueError if it is malformed."""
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
        case "dict" | "Counter" | "OrderedDict", list():
            return _MAPPINGS[tag]({_decode(key): _decode(item) for key, item in body})
        case "defaultdict", [default, pairs]:
            return defaultdict(_DEFAULTS[default], _decode(pairs))
        case "deque", [maxlen, list(items)]:
            return deque(_decode(items), maxlen)
        case "bytes" | "bytearray", str():
            return _BYTES[tag](base64.b64decode(body, validate=True))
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
    """Simplifies tagged JSON for display: a dict with string keys becomes a plain object."""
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


_DIGEST = "sha256:"


def writes_folder(value: object) -> bool:
    """Returns whether `value` stores itself through `save(folder)` and `load(folder)`."""
    return callable(getattr(value, "save", None)) and callable(getattr(value, "load", None))


def save_folder(name: str, value: Any) -> dict[str, bytes]:
    """Calls `value.save` on a temporary folder, and returns the files it wrote, by path."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        value.save(folder)
        found = [file for file in sorted(folder.rglob("*")) if file.is_file()]
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}
    if not files:
        raise UsageError(f"extras[{name!r}].save(folder) has written no file into that folder.")
    return files


def file_digests(files: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the SHA-256 checksum of each file, by name."""
    return {name: _DIGEST + hashlib.sha256(data).hexdigest() for name, data in files.items()}


def read_folder(item: StoragePath, extra: StoredExtra) -> dict[str, bytes]:
    """Reads the files of an extra's folder, and raises if one is missing or damaged.

    The files in another writer's checkpoint have no checksums, so they only have to exist.
    """
    expected: dict[str, Any] = {}
    for state in extra.states:
        expected |= decode(state)
    present = item.walk().keys() - {names.COMMIT_MARKER}
    files = {name: (item / name).require() for name in sorted(present & expected.keys())}
    found = file_digests(files)
    for name, digest in expected.items():
        if name not in files or (str(digest).startswith(_DIGEST) and found[name] != digest):
            problem = f"{item.name}/{name} is missing, or does not match its checksum"
            raise DamageError(f"{item.parent} is damaged: {problem}.", [problem])
    return files


def load_folder(value: Any, files: Mapping[str, bytes]) -> None:
    """Writes `files` to a temporary folder, and calls `value.load` on it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        value.load(folder)
