"""Gets and sets the state of data iterators, loaders and random generators in one way.

It also converts a Grain iterator to and from the files of Grain's own checkpoint handler.
"""

import contextlib
import copy
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from schemagen.interpreter import without_root_handler
from schemagen.plan import comparison
from schemagen.state import generators
from schemagen.state.tagged import TaggedCopy


class _GeneratorAsIterator:
    """An adapter that gives a random generator `get_state` and `set_state`."""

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
    """A state that was loaded into a loader, which may not have applied it yet."""

    loaded: Any
    reported: Any  # What `state_dict` returned just after the load, as tagged JSON.


# Keyed by the id of the loader, which need not be hashable.
_stashed: dict[int, _Stashed] = {}


class _LoaderAsIterator:
    """An adapter that gives a loader with a `state_dict` `get_state` and `set_state`.

    Some loaders, such as Hugging Face's, only stash a loaded state until they are next read. Until
    then `state_dict` gives their old position, so `get_state` returns the loaded state instead.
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
    """Returns whether `value` has a state to get and set: an iterator, loader or generator."""
    return _has_plain_state(value) or is_loader(value)


def is_loader(value: object) -> bool:
    """Returns whether `value` is saved through `state_dict`. `get_state` wins if it has both."""
    has_state_dict = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_state_dict and not _has_plain_state(value)


def _has_plain_state(value: object) -> bool:
    if generators.is_generator(value):
        return True
    return hasattr(value, "get_state") and hasattr(value, "set_state")


def get_state(iterator: Any) -> Any:
    """Returns the current state of an iterator, a loader or a random generator."""
    return _adapted(iterator).get_state()


def set_state(iterator: Any, state: Any) -> None:
    """Sets an iterator, a loader or a random generator to a state that `get_state` returned."""
    _adapted(iterator).set_state(state)


def _adapted(iterator: Any) -> Any:
    if generators.is_generator(iterator):
        return _GeneratorAsIterator(iterator)
    if is_loader(iterator):
        return _LoaderAsIterator(iterator)
    return iterator


def is_grain(value: object) -> bool:
    """Returns whether `value` is one of Grain's iterators."""
    return is_iterator(value) and bool(_grain_classes(value))


def is_elastic(value: object) -> bool:
    """Returns whether `value` is Grain's `ElasticIterator`."""
    return "ElasticIterator" in _grain_classes(value)


def _grain_classes(value: object) -> list[str]:
    """Returns the names of the Grain classes that `value` is an instance of.

    Names are used because Grain is optional, and so cannot be imported here.
    """
    classes = type(value).__mro__
    return [cls.__name__ for cls in classes if cls.__module__.partition(".")[0] == "grain"]


def grain_handler() -> Any:
    """Imports Grain and returns its Orbax checkpoint handler."""
    import grain.checkpoint

    return grain.checkpoint.CheckpointHandler()


def to_grain_files(iterator: Any) -> dict[str, bytes]:
    """Returns the files that Grain's own handler writes for an iterator, by name."""
    with tempfile.TemporaryDirectory() as folder, without_root_handler():
        grain_handler().save(epath.Path(folder), item=iterator)
        return {file.name: file.read_bytes() for file in epath.Path(folder).iterdir()}


def set_from_grain_files(iterator: Any, files: Mapping[str, bytes]) -> None:
    """Restores an iterator from the files that Grain's own handler wrote."""
    with tempfile.TemporaryDirectory() as folder, without_root_handler():
        for name, data in files.items():
            epath.Path(folder, name).write_bytes(data)
        grain_handler().restore(epath.Path(folder), item=iterator)
