"""Extras: JSON values and data iterators, which are committed in the manifest."""

import base64
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from schemagen.core.documents import MAX_DEPTH, Extra
from schemagen.core.errors import MismatchError, UsageError, count, did_you_mean, summarize
from schemagen.core.layouts.base import AUX_KEY
from schemagen.runtime.hosts.quiet import without_root_handler
from schemagen.runtime.state import generators
from schemagen.runtime.store.files import Place
from schemagen.runtime.store.names import MAIN_ITEMS

Extras = Mapping[str, Any]
Captured = dict[str, tuple[str, Any]]  # One host's kind and state, by name.


class _Draws:
    """A random generator as an iterator."""

    def __init__(self, generator: generators.Generator) -> None:
        self._generator, self._algorithm = generator, generators.algorithm(generator)

    def get_state(self) -> dict[str, list[int]]:
        return {self._algorithm: generators.to_words(self._generator).tolist()}

    def set_state(self, state: dict[str, list[int]]) -> None:
        if list(state) != [self._algorithm]:
            raise ValueError(f"it is a {self._algorithm}, and the state is of {', '.join(state)}")
        generators.set_words(self._generator, state[self._algorithm])


def _stateful(value: Any) -> Any:
    return _Draws(value) if generators.is_generator(value) else value


def _is_iterator(value: object) -> bool:
    value = _stateful(value)
    return hasattr(value, "get_state") and hasattr(value, "set_state")


def _grain_classes(value: object) -> set[str]:
    return {c.__name__ for c in type(value).__mro__ if c.__module__.partition(".")[0] == "grain"}


def validate(extras: Extras | None) -> Extras:
    if extras is None:
        return {}
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise UsageError('`extras` maps names to JSON values and iterators: {"data": iterator}.')
    return extras


def capture(extras: Extras | None) -> Captured:
    """Copies the extras as they are now."""
    captured = {}
    for name, value in validate(extras).items():
        kind, state = ("value", value)
        if _is_iterator(value):
            kind, state = "iterator", _stateful(value).get_state()
        if kind == "iterator" and isinstance(state, bytes):
            kind, state = "bytes", base64.b64encode(state).decode()
        elif _grain_classes(value) and kind == "iterator":
            state = json.loads(json.dumps(state))  # Grain's own handler does the same.
        captured[name] = (kind, _copy_json(state, f"extras[{name!r}]", 0))
    return captured


def _copy_json(value: Any, where: str, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"{where[:60]}... is nested more than {MAX_DEPTH} deep.")
    if value is None or isinstance(value, str | int | float):
        return json.loads(json.dumps(value))
    if isinstance(value, list):
        return [_copy_json(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {
            key: _copy_json(item, f"{where}[{key!r}]", depth + 1) for key, item in value.items()
        }
    kind = (
        "dict with keys that are not strings" if isinstance(value, dict) else type(value).__name__
    )
    mend = "Pass its `.tolist()`, or put it in the state. " if hasattr(value, "tolist") else ""
    kind = "JAX array" if isinstance(value, jax.Array) else kind
    raise UsageError(
        f"{where} is a {kind}, which would not come back from JSON as it is. {mend}An extra is "
        "made of dicts, lists, strings, numbers and None, or has `get_state` and `set_state`."
    )


def combine(hosts: Sequence[Captured]) -> dict[str, Extra]:
    if any(captured.keys() != hosts[0].keys() for captured in hosts):
        raise UsageError("Every host must save extras of the same names.")
    combined = {}
    for name, (kind, first) in hosts[0].items():
        states = [captured[name][1] for captured in hosts]
        shared = kind == "value" and all(json.dumps(x) == json.dumps(first) for x in states)
        combined[name] = Extra(kind, [first] if shared else states, not shared)
    return combined


def _grain_handler() -> Any:
    import grain.checkpoint

    return grain.checkpoint.CheckpointHandler()


class GrainItems(NamedTuple):
    """Grain's iterators as Grain writes them, for readers without schemagen."""

    files: dict[str, bytes]
    handlers: dict[str, str]


def grain_items(extras: Extras | None) -> GrainItems:
    items = GrainItems({}, {})
    for name, value in validate(extras).items():
        free = name.isidentifier() and name not in (*MAIN_ITEMS, AUX_KEY, "metrics")
        if free and _is_iterator(value) and _grain_classes(value):
            with tempfile.TemporaryDirectory() as folder, without_root_handler():
                (handler := _grain_handler()).save(epath.Path(folder), item=value)
                items.files.update(
                    (f"{name}/{x.name}", x.read_bytes()) for x in epath.Path(folder).iterdir()
                )
            items.handlers[name] = handler.typestr()
    return items


class Resumption:
    """Checks the stored extras against the given ones, and changes nothing until `apply`."""

    def __init__(
        self, stored: Mapping[str, Extra], given: Extras | None, step: Place | None
    ) -> None:
        self.values = dict(validate(given))
        self.unclaimed: list[str] = []  # Iterators that nobody passed, and other hosts' values.
        self._actions: dict[str, Callable[[], object]] = {}
        for name, extra in stored.items():
            self._take(name, extra)
        for name, value in validate(given).items():
            if step and _is_iterator(value) and name not in stored:
                self._find_grain_item(name, step, stored)

    def _take(self, name: str, extra: Extra) -> None:
        given: Any = self.values.get(name)
        states = (
            [base64.b64decode(s) for s in extra.states] if extra.kind == "bytes" else extra.states
        )
        same_hosts = extra.per_host and len(states) == jax.process_count()
        state = states[jax.process_index() if same_hosts else 0]
        # Only over a MapDataset is its state one position that all hosts share.
        is_global = isinstance(state, dict) and state.keys() == {"global_next_index"}
        elastic = "ElasticIterator" in _grain_classes(given) and is_global
        elastic = elastic and states.count(state) == len(states)
        usable = same_hosts or elastic or not extra.per_host
        if not _is_iterator(given):
            if usable:
                self.values[name] = state
            if extra.kind != "value" or not usable:
                self.unclaimed.append(name)
        elif extra.kind == "value":
            raise MismatchError(f"The extra {name!r} was saved as a value, not from an iterator.")
        elif usable:
            self._actions[name] = lambda: _stateful(given).set_state(state)
        else:
            raise MismatchError(
                f"The iterator {name!r} was saved by {count(len(states), 'host')}, each with its "
                f"own position, and this job has {jax.process_count()}: examples would be repeated "
                "or skipped. Use as many hosts, use Grain's ElasticIterator over a MapDataset, or "
                "leave it out of `extras` to start it afresh."
            )

    def _find_grain_item(self, name: str, step: Place, stored: Mapping[str, Extra]) -> None:
        iterator = self.values[name]
        if not (
            _grain_classes(iterator) and name.isidentifier() and (files := (step / name).list())
        ):
            raise MismatchError(
                f"{step} has no extra {name!r}{did_you_mean(name, stored)}. To start that "
                "iterator afresh, leave it out of `extras` for this restore."
            )
        contents = {
            x: (step / name / x).require() for x, is_folder in files.items() if not is_folder
        }

        def restore() -> None:
            with tempfile.TemporaryDirectory() as folder, without_root_handler():
                for file, data in contents.items():
                    epath.Path(folder, file).write_bytes(data)
                _grain_handler().restore(epath.Path(folder), item=iterator)

        self._actions[name] = restore

    def apply(self) -> None:
        for name, action in self._actions.items():
            try:
                action()
            except Exception as error:
                message = f"The iterator {name!r} refused its stored state. {summarize(error)}"
                raise MismatchError(message) from error
