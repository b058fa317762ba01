"""Iterators: whatever can give and take its state, random generators, and Grain's own files."""

import contextlib
import copy
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from schemagen.history import comparison
from schemagen.interpreter import without_root_handler
from schemagen.state import generators
from schemagen.state.tagged import TaggedCopy


class _GeneratorAsIterator:
    def __init__(self, generator: generators.Generator) -> None:
        self._generator = generator
        self._algorithm = generators.algorithm(generator)

    def get_state(self) -> dict[str, Any]:
        words = generators.to_words(self._generator).tolist()
        return {self._algorithm: words, "seeds": generators.seeds_of(self._generator)}

    def set_state(self, state: dict[str, Any]) -> None:
        if self._algorithm not in state:
            raise ValueError(f"it is a {self._algorithm}, and the state is of {next(iter(state))}")
        generators.set_words(self._generator, state[self._algorithm])
        if state.get("seeds"):
            generators.set_seeds(self._generator, state["seeds"])


class _Stashed(NamedTuple):
    loaded: Any
    reported: Any  # What `state_dict` said just after that, as tagged JSON.


# By the id of the loader, which need not be hashable.
_stashed: dict[int, _Stashed] = {}


class _LoaderAsIterator:
    """Some loaders, such as Hugging Face's, only stash a state until they are next read.

    Until then `state_dict` gives their old position, so the loaded state takes its place.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def get_state(self) -> Any:
        state = self._loader.state_dict()
        stashed = _stashed.get(id(self._loader))
        if stashed is not None and comparison.are_equal(_comparable(state), stashed.reported):
            return stashed.loaded
        _stashed.pop(id(self._loader), None)
        return state

    def set_state(self, state: Any) -> None:
        loaded = copy.deepcopy(state)
        _stashed.pop(id(self._loader), None)
        self._loader.load_state_dict(state)
        # Some have no state until they are started, and then cannot report an old one.
        with contextlib.suppress(Exception):
            reported = _comparable(self._loader.state_dict())
            weakref.finalize(self._loader, _stashed.pop, id(self._loader), None)
            _stashed[id(self._loader)] = _Stashed(loaded, reported)


def _comparable(state: Any) -> Any:
    return TaggedCopy(state, "A loader's state").value


def is_iterator(value: object) -> bool:
    return _has_plain_state(value) or is_loader(value)


def is_loader(value: object) -> bool:
    """Whether its state is a `state_dict`. One that also has `get_state` is saved through that."""
    has_state_dict = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_state_dict and not _has_plain_state(value)


def _has_plain_state(value: object) -> bool:
    if generators.is_generator(value):
        return True
    return hasattr(value, "get_state") and hasattr(value, "set_state")


def get_state(iterator: Any) -> Any:
    return _adapted(iterator).get_state()


def set_state(iterator: Any, state: Any) -> None:
    _adapted(iterator).set_state(state)


def _adapted(iterator: Any) -> Any:
    if generators.is_generator(iterator):
        return _GeneratorAsIterator(iterator)
    if is_loader(iterator):
        return _LoaderAsIterator(iterator)
    return iterator


def is_grain(value: object) -> bool:
    return is_iterator(value) and bool(_grain_classes(value))


def is_elastic(value: object) -> bool:
    return "ElasticIterator" in _grain_classes(value)


def _grain_classes(value: object) -> list[str]:
    """Goes by names, since Grain is optional."""
    classes = type(value).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.partition(".")[0] == "grain"]


def grain_handler() -> Any:
    import grain.checkpoint

    return grain.checkpoint.CheckpointHandler()


def to_grain_files(iterator: Any) -> dict[str, bytes]:
    """The files that Grain's own handler writes, by name."""
    with tempfile.TemporaryDirectory() as folder, without_root_handler():
        grain_handler().save(epath.Path(folder), item=iterator)
        return {file.name: file.read_bytes() for file in epath.Path(folder).iterdir()}


def set_from_grain_files(iterator: Any, files: Mapping[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder, without_root_handler():
        for name, data in files.items():
            epath.Path(folder, name).write_bytes(data)
        grain_handler().restore(epath.Path(folder), item=iterator)
