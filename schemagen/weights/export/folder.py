"""Writes a folder of weights and its config, whole or not at all.

The files gather in a hidden draft. They then move into the folder one by one, since buckets and
some mounts cannot rename a folder, and the file that a loader looks for moves last. Meanwhile a
journal in the folder names them, so that the next export can clear away those of a killed one.
"""

import json
import os
import posixpath
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import safetensors.numpy

from schemagen.arrays.regions import Array
from schemagen.errors import DamageError, StorageError, UsageError, listing
from schemagen.fields import Json, parse_json
from schemagen.history.masking import MASK, mask_local_paths
from schemagen.storage import retries
from schemagen.storage.files import Access, Directory, StoragePath, access_to, restrict
from schemagen.weights.export.companions import matches
from schemagen.weights.published import hub, names
from schemagen.weights.published.headers import file_size
from schemagen.weights.published.sources import locate_weights

_DTYPE_KEYS = ("dtype", "torch_dtype")


def updated_config(
    file: StoragePath, dtype: str | None = None, *, is_dequantized: bool = False
) -> bytes:
    """Transformers would otherwise convert the weights back, or look for their scales."""
    data = file.require()
    try:
        original = dict(parse_json(data))
    except (ValueError, TypeError) as error:
        if dtype is None and not is_dequantized:
            return data
        raise DamageError(f"{file} is no JSON object: {error}") from None
    config = _updated(original, dtype, is_dequantized)
    if dtype is not None and not any(key in config for key in _DTYPE_KEYS):
        config["dtype"] = dtype
    return data if config == original else _encode_json(config)


def dtype_in_config(file: StoragePath) -> str | None:
    config = file.read_json()
    return config.get("dtype") or config.get("torch_dtype")


def _updated(original: Json, dtype: str | None, is_dequantized: bool) -> Json:
    config: Json = {}
    for key, value in original.items():
        if key == "quantization_config" and is_dequantized:
            continue
        if dtype is not None and key in _DTYPE_KEYS:
            value = dtype
        elif isinstance(value, dict):  # The config of a part, such as `text_config`.
            value = _updated(value, dtype, is_dequantized)
        elif key != "content" and _is_local_path(value):  # A token's `content` may look like one.
            value = posixpath.basename(value.rstrip("/"))
        config[key] = value
    return config


def _is_local_path(value: Any) -> bool:
    return (
        isinstance(value, str) and value.count("/") > 1 and mask_local_paths(value).startswith(MASK)
    )


def _encode_json(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


_PIECE_BYTES = 1 << 26
_OTHER_WEIGHTS = ("pytorch_model*.bin", "flax_model*.msgpack", "tf_model*.h5")


class ExportFolder:
    def __init__(self, directory: Directory, reserved: Sequence[str] = ()) -> None:
        """It writes nothing yet. The folder may hold no weights, and no `reserved` file."""
        if hub.is_on_hub(directory):
            raise UsageError(f"Cannot export to {directory}. Export to a folder, and upload that.")
        self._place = locate_weights(directory)
        self._reserved = reserved
        self._require_vacant()
        name = _draft_prefix(self._place) + secrets.token_hex(8)
        self._draft = _home_of_draft(self._place) / name
        self._journal = self._place / f"{name}.json"
        self._drafted: list[str] = []
        self._unfinished: list[str] = []  # In the folder, or on their way there.
        self._access = Access()

    def begin(self, sources: Iterable[StoragePath]) -> None:
        """No file will be readable by anyone who cannot read all of `sources`."""
        self._access = access_to(sources, self._place)
        self._draft.make_folder()
        restrict(self._draft, self._access)

    def write_shard(self, name: str, tensors: dict[str, Array]) -> None:
        def save(path: str) -> None:
            safetensors.numpy.save_file(tensors, path, {"format": "pt"})
            # The library makes its files private, so a server could not read them.
            os.chmod(path, os.stat(os.path.dirname(path)).st_mode & 0o666)

        (self._draft / name).write_with(save)
        self._add(name)

    def write(self, name: str, data: bytes) -> None:
        self._draft.write({name: data})
        self._add(name)

    def copy(self, name: str, file: StoragePath, data: bytes | None, *, is_public: bool) -> None:
        """With `data`, those bytes take the place of the file's own."""
        access = self._access if is_public else self._access & access_to([file], self._place)

        def save(path: str) -> None:
            with open(path, "wb") as copy:
                restrict(StoragePath(path), access)
                copy.writelines(_pieces_of(file) if data is None else [data])

        (self._draft / name).write_with(save)
        self._drafted.append(name)

    def file_of_user(self, name: str) -> StoragePath | None:
        """A file that the folder has already is the user's, and stays."""
        place = self._place / name
        is_users = name.partition("/")[0] in self.names_of_user() and place.walk()
        return place if is_users else None

    def _add(self, name: str) -> None:
        restrict(self._draft / name, self._access)
        self._drafted.append(name)

    def write_json(self, name: str, document: object) -> None:
        self.write(name, _encode_json(document))

    def commit(self, last: str) -> None:
        """`last` is the file that a loader looks for."""
        self._require_vacant()
        self._clear_killed_exports()
        others = [name for name in self._drafted if name != last]
        self._draft.write({self._journal.name: _encode_json({"files": others})})
        for name in (self._journal.name, *others):
            self._move_in(name)
        self._require_arrived()
        self._place.sync()
        self._move_in(last)
        self._require_arrived()
        self._place.sync()
        self._unfinished = []
        with retries.at_once():
            self._remove_hidden_files()

    def close(self) -> None:
        """Removes the draft, and what a commit that failed has moved."""
        with retries.at_once():
            # Without its journal, another export has taken the folder over.
            if self._unfinished and self._journal.walk():
                for name in reversed(self._unfinished):
                    (self._place / name).remove()
        with retries.at_once():
            self._draft.remove()

    def _move_in(self, name: str) -> None:
        self._unfinished.append(name)
        (self._draft / name).move(self._place / name)

    def _require_arrived(self) -> None:
        entries = self._place.list() or {}
        lost = [name for name in self._unfinished if name.partition("/")[0] not in entries]
        if lost:
            raise StorageError(
                f"Files vanished from {self._place} during the export. Does another process "
                f"export to it?{listing(lost, 8)}"
            )

    def _require_vacant(self) -> None:
        if self._place.list() is None and self._place.walk():
            raise UsageError(f"{self._place} is a file. Weights are exported to a folder.")
        for name in sorted(self.names_of_user()):
            if names.is_weight_file(name) or matches(name, [*_OTHER_WEIGHTS, *self._reserved]):
                raise UsageError(
                    f"{self._place} already holds weights ({name}). Export to another folder."
                )

    def names_of_user(self) -> set[str]:
        """What the folder holds, but for the files of killed exports."""
        entries = self._place.list() or {}
        found = set(entries)
        for journal in names.unfinished_journals(entries):
            found -= _files_in_journal(self._place / journal, entries)
        return found

    def _clear_killed_exports(self) -> None:
        entries = self._place.list() or {}
        for journal in names.unfinished_journals(entries):
            for name in _files_in_journal(self._place / journal, entries):
                (self._place / name).remove()
            (self._place / journal).remove()

    def _remove_hidden_files(self) -> None:
        """The journal, and the drafts of killed exports, which can no longer be committed."""
        self._journal.remove()
        for name in self._place.list() or {}:
            if name.startswith(_draft_prefix(self._place)):
                (self._place / name).remove()


def _pieces_of(file: StoragePath) -> Iterator[memoryview]:
    size = file_size(file)
    if size is None:
        raise DamageError(f"{file} is missing.")
    for start in range(0, size, _PIECE_BYTES):
        yield file.read_range(start, min(start + _PIECE_BYTES, size))


def _home_of_draft(folder: StoragePath) -> StoragePath:
    """On a disk, the nearest folder that exists, so that a failed export leaves no new one."""
    while not folder.is_remote and folder.list() is None:
        folder = folder.parent
    return folder


def _draft_prefix(folder: StoragePath) -> str:
    """It tells a folder's own drafts from those of exports to new folders below it."""
    return f"{names.EXPORT_PREFIX}{zlib.crc32(folder.url.encode()):08x}-"


def _files_in_journal(journal: StoragePath, entries: Mapping[str, bool]) -> set[str]:
    """Only files of the journal's own folder count, whatever it says."""
    listed = journal.read_json().get("files")
    if not isinstance(listed, list):
        raise DamageError(f"{journal} is damaged: it lists no files.")
    files = [name for name, is_folder in entries.items() if not is_folder]
    return {name for name in files if name in listed}
