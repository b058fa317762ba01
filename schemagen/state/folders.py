"""Extras that write files of their own, with `save(folder)` and `load(folder)`."""

import hashlib
import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

from schemagen.errors import DamageError, UsageError
from schemagen.state import tagged
from schemagen.state.tagged import Extra
from schemagen.storage import names
from schemagen.storage.files import Place

_DIGEST = "sha256:"


def has_folder(value: object) -> bool:
    return callable(getattr(value, "save", None)) and callable(getattr(value, "load", None))


def save(name: str, value: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        value.save(folder)
        found = [file for file in sorted(folder.rglob("*")) if file.is_file()]
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}
    if not files:
        raise UsageError(f"extras[{name!r}].save(folder) has written no file into that folder.")
    return files


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: _DIGEST + hashlib.sha256(data).hexdigest() for name, data in files.items()}


def read(item: Place, extra: Extra) -> dict[str, bytes]:
    """Checks each file that has a checksum. Those of another writer's step have none."""
    expected: dict[str, Any] = {}
    for state in extra.states:
        expected |= tagged.decode(state)
    present = item.walk().keys() - {names.COMMIT_MARKER}
    files = {name: (item / name).require() for name in sorted(present & expected.keys())}
    found = digests(files)
    for name, digest in expected.items():
        if name not in files or (str(digest).startswith(_DIGEST) and found[name] != digest):
            problem = f"{item.name}/{name} is missing, or does not match its checksum"
            raise DamageError(f"{item.parent} is damaged: {problem}.", [problem])
    return files


def load(value: Any, files: Mapping[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = pathlib.Path(temporary)
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        value.load(folder)
