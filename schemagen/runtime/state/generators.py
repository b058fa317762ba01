"""Random generators of NumPy and of Python, whose state is saved as an array of words."""

import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from schemagen.runtime.arrays.regions import Array

Generator = np.random.Generator | np.random.RandomState | random.Random

_INT_BYTES = 16  # PCG64's state is the widest.


def is_generator(value: object) -> bool:
    return isinstance(value, Generator) and not isinstance(value, random.SystemRandom)


def algorithm(generator: Generator) -> str:
    """It ends the leaf's path, so that one algorithm's state never loads into another."""
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator).__name__
    if isinstance(generator, np.random.RandomState):
        return f"RandomState{_state(generator)['bit_generator']}"
    return "Random"


def to_words(generator: Generator) -> Array:
    def encode(number: Any) -> bytes:
        if isinstance(number, np.ndarray):
            return number.tobytes()
        if isinstance(number, float):
            return struct.pack("<d", number)
        return int(number).to_bytes(_INT_BYTES, "little")

    fields = _fields(_state(generator))
    return np.frombuffer(b"".join(encode(owner[key]) for owner, key in fields), np.uint32).copy()


def set_words(generator: Generator, words: Any) -> None:
    data, state = np.asarray(words, np.uint32).tobytes(), _state(generator)
    for owner, key in _fields(state):
        old = owner[key]
        if isinstance(old, np.ndarray):
            owner[key], size = np.frombuffer(data, old.dtype, old.size).copy(), old.nbytes
        elif isinstance(old, float):
            owner[key], size = struct.unpack_from("<d", data)[0], 8
        else:
            owner[key], size = int.from_bytes(data[:_INT_BYTES], "little"), _INT_BYTES
        data = data[size:]
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        spare = state["gauss"] if state["has_gauss"] else None
        generator.setstate((state["version"], tuple(state["key"].tolist()), spare))


def _state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, key, spare = generator.getstate()
    gauss = {"has_gauss": spare is not None, "gauss": 0.0 if spare is None else spare}
    return {"version": version, "key": np.array(key, np.uint32), **gauss}


def _fields(state: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for key in sorted(state):
        if isinstance(state[key], dict):
            yield from _fields(state[key])
        elif not isinstance(state[key], str):
            yield state, key
