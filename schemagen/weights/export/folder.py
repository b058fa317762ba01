"""Writes a folder of weights and its config, whole or not at all.

The files are written to a hidden staging folder. They then move into the folder one by one, since
buckets and some mounts cannot rename a folder, and the file that a loader looks for moves last.
Meanwhile a journal in the folder lists them, so that the next export can clean up after a kill.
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
from schemagen.plan.masking import MASK, mask_local_paths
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
    """Returns the bytes of a config file, updated to describe the exported weights.

    It sets the dtype and drops an outdated `quantization_config`, or Transformers would convert
    the weights back or look for their scales. It also cuts local paths to their last part, so
    "/home/me/gpt2" becomes "gpt2". If `dtype` is None, the file's dtype stays as it is.
    """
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
    """Returns the dtype that a model's config names, or None."""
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
    """The destination of an export, whose files are staged and then committed together."""

    def __init__(self, directory: Directory, reserved: Sequence[str] = ()) -> None:
        """Checks that the folder holds no weights and no `reserved` file. Writes nothing."""
        if hub.is_on_hub(directory):
            raise UsageError(f"Cannot export to {directory}. Export to a folder, and upload that.")
        self._place = locate_weights(directory)
        self._reserved = reserved
        self._require_vacant()
        name = _staging_prefix(self._place) + secrets.token_hex(8)
        self._staging = _staging_parent(self._place) / name
        self._journal = self._place / f"{name}.json"
        self._staged: list[str] = []
        self._unfinished: list[str] = []  # Files that an unfinished commit has begun to move.
        self._access = Access()

    def begin(self, sources: Iterable[StoragePath]) -> None:
        """Creates the staging folder. Only those who can read all `sources` can read its files."""
        self._access = access_to(sources, self._place)
        self._staging.make_folder()
        restrict(self._staging, self._access)

    def write_shard(self, name: str, tensors: dict[str, Array]) -> None:
        """Stages one safetensors file."""

        def save(path: str) -> None:
            safetensors.numpy.save_file(tensors, path, {"format": "pt"})
            # The library makes its files private, so give them the folder's permissions instead.
            os.chmod(path, os.stat(os.path.dirname(path)).st_mode & 0o666)

        (self._staging / name).write_with(save)
        self._add(name)

    def write(self, name: str, data: bytes) -> None:
        """Stages a file that holds `data`."""
        self._staging.write({name: data})
        self._add(name)

    def copy(self, name: str, file: StoragePath, data: bytes | None, *, is_public: bool) -> None:
        """Stages a copy of `file`, or `data` in its place.

        Unless `is_public`, only those who can read `file` can read the copy.
        """
        access = self._access if is_public else self._access & access_to([file], self._place)

        def save(path: str) -> None:
            with open(path, "wb") as copy:
                restrict(StoragePath(path), access)
                copy.writelines(_pieces_of(file) if data is None else [data])

        (self._staging / name).write_with(save)
        self._staged.append(name)

    def file_of_user(self, name: str) -> StoragePath | None:
        """Returns the file of this name that the folder already has, or None.

        An export leaves such a file, say an edited config.json, in place of the original model's.
        A file that a killed export left behind does not count.
        """
        place = self._place / name
        is_users = name.partition("/")[0] in self.names_of_user() and place.walk()
        return place if is_users else None

    def _add(self, name: str) -> None:
        restrict(self._staging / name, self._access)
        self._staged.append(name)

    def write_json(self, name: str, document: object) -> None:
        """Stages a JSON file."""
        self.write(name, _encode_json(document))

    def commit(self, last: str) -> None:
        """Moves the staged files into the folder, ending with `last`, which a loader looks for."""
        self._require_vacant()
        self._clear_killed_exports()
        others = [name for name in self._staged if name != last]
        self._staging.write({self._journal.name: _encode_json({"files": others})})
        for name in (self._journal.name, *others):
            self._move_in(name)
        self._require_arrived()
        self._place.sync()
        self._move_in(last)
        self._require_arrived()
        self._place.sync()
        self._unfinished = []
        with retries.best_effort():
            self._remove_hidden_files()

    def close(self) -> None:
        """Removes the staging folder, and any files that a failed commit has moved."""
        with retries.best_effort():
            # If our journal is gone, another export has taken the folder over: leave its files.
            if self._unfinished and self._journal.walk():
                for name in reversed(self._unfinished):
                    (self._place / name).remove()
        with retries.best_effort():
            self._staging.remove()

    def _move_in(self, name: str) -> None:
        self._unfinished.append(name)
        (self._staging / name).move(self._place / name)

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
        """Returns the names in the folder, except the files that killed exports left."""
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
        """Removes the journal, and the staging folders of killed exports."""
        self._journal.remove()
        for name in self._place.list() or {}:
            if name.startswith(_staging_prefix(self._place)):
                (self._place / name).remove()


def _pieces_of(file: StoragePath) -> Iterator[memoryview]:
    size = file_size(file)
    if size is None:
        raise DamageError(f"{file} is missing.")
    for start in range(0, size, _PIECE_BYTES):
        yield file.read_range(start, min(start + _PIECE_BYTES, size))


def _staging_parent(folder: StoragePath) -> StoragePath:
    """Returns the folder in which to create the staging folder.

    On a disk it is the nearest one that exists, so that a failed export leaves no new folder.
    """
    while not folder.is_remote and folder.list() is None:
        folder = folder.parent
    return folder


def _staging_prefix(folder: StoragePath) -> str:
    """Returns the prefix of the names of a folder's staging folders.

    Its checksum of the URL keeps them apart from the staging folders of exports to new
    subfolders, which lie in the same place.
    """
    return f"{names.EXPORT_PREFIX}{zlib.crc32(folder.url.encode()):08x}-"


def _files_in_journal(journal: StoragePath, entries: Mapping[str, bool]) -> set[str]:
    """Returns the files that a journal lists, ignoring any that are not in its own folder."""
    listed = journal.read_json().get("files")
    if not isinstance(listed, list):
        raise DamageError(f"{journal} is damaged: it lists no files.")
    files = [name for name, is_folder in entries.items() if not is_folder]
    return {name for name in files if name in listed}
