"""Converts the state of NumPy's and Python's random generators to and from uint32 arrays."""

import json
import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from schemagen.arrays.regions import Array

Generator = np.random.Generator | np.random.RandomState | random.Random

_INT_BYTES = 16  # PCG64's state is the widest.


def is_generator(value: object) -> bool:
    """Returns whether `value` is a NumPy or Python random generator whose state can be saved."""
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def algorithm(generator: Generator) -> str:
    """Returns the name of a generator's algorithm, such as "PCG64".

    The name ends the leaf's path, so that one algorithm's state never loads into another.
    """
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    if isinstance(generator, np.random.RandomState):
        return f"RandomState{_state(generator)['bit_generator']}"
    return "Random"


def seeds_of(generator: Generator) -> str | None:
    """Returns the state of the `SeedSequence` that `spawn` uses, as JSON, or None without one."""
    seeds = _seed_sequence(generator)
    return None if seeds is None else json.dumps(seeds.state, default=lambda x: x.tolist())


def set_seeds(generator: Generator, text: str) -> None:
    """Sets a generator's `SeedSequence` to the state that `seeds_of` returned."""
    seeds = _seed_sequence(generator)
    if seeds is not None:  # It is read-only and cannot be replaced, so initialise it again.
        np.random.SeedSequence.__init__(seeds, **json.loads(text))


def _seed_sequence(generator: Generator) -> np.random.SeedSequence | None:
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return seeds if isinstance(seeds, np.random.SeedSequence) else None


def to_words(generator: Generator) -> Array:
    """Returns a generator's state as a flat array of uint32."""
    fields = _fields(_state(generator))
    data = b"".join(_encode(owner[key]) for owner, key in fields)
    return np.frombuffer(data, np.uint32).copy()


def set_words(generator: Generator, words: Any) -> None:
    """Sets a generator, in place, to the state that `to_words` returned."""
    data = np.asarray(words, np.uint32).tobytes()
    state = _state(generator)
    for owner, key in _fields(state):
        size = len(_encode(owner[key]))
        owner[key] = _decode(data[:size], like=owner[key])
        data = data[size:]
    _set_state(generator, state)


def _encode(field: Any) -> bytes:
    if isinstance(field, np.ndarray):
        return field.tobytes()
    if isinstance(field, float):
        return struct.pack("<d", field)
    return int(field).to_bytes(_INT_BYTES, "little")


def _decode(data: bytes, like: Any) -> Any:
    if isinstance(like, np.ndarray):
        return np.frombuffer(data, like.dtype, like.size).copy()
    if isinstance(like, float):
        return struct.unpack("<d", data)[0]
    return int.from_bytes(data, "little")


def _state(generator: Generator) -> Any:
    """Returns a generator's state as nested dicts, in NumPy's form even for Python's own."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, key, gauss = generator.getstate()
    return {
        "version": version,
        "key": np.array(key, np.uint32),
        "has_gauss": gauss is not None,
        "gauss": 0.0 if gauss is None else gauss,
    }


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        gauss = state["gauss"] if state["has_gauss"] else None
        generator.setstate((state["version"], tuple(state["key"].tolist()), gauss))


def _fields(state: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the dict and the key of each number or array in a generator's state."""
    for key in sorted(state):
        if isinstance(state[key], dict):
            yield from _fields(state[key])
        elif not isinstance(state[key], str):
            yield state, key
