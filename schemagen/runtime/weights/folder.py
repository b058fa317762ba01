"""Writes a folder of weights, whole or not at all."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.numpy

from schemagen.core.errors import DamageError, StorageError, UsageError, summarize
from schemagen.runtime.arrays.regions import Array
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.published import INDEX, SINGLE, local_path, weight_files

COMPANIONS = (
    *("config.json", "*_config.json", "tokenizer*", "vocab.*", "merges.txt", "*.model"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "*.tiktoken"),
)
_OTHER_WEIGHTS = ("pytorch_model*.bin", "flax_model*.msgpack", "tf_model*.h5")


class Folder:
    """Files gather in a hidden folder on the same disk, and move out of it once all are there."""

    def __init__(self, directory: Directory) -> None:
        self.path = local_path(directory)
        with self._reporting():
            self._require_vacant()
            nearest = next(x for x in (self.path, *self.path.parents) if x.exists())
            self._hidden = Path(tempfile.mkdtemp(prefix=".schemagen-export-", dir=nearest))
            self._draft = self._hidden / "weights"  # With the usual permissions, unlike its parent.
            self._draft.mkdir()

    def write_shard(self, name: str, tensors: dict[str, Array]) -> None:
        with self._reporting():
            safetensors.numpy.save_file(tensors, self._draft / name, {"format": "pt"})
            # The library makes its files private, so a server could not read them.
            (self._draft / name).chmod(self._draft.stat().st_mode & 0o666)

    def write_index(self, shards: Mapping[str, str], total_size: int) -> None:
        index = {"metadata": {"total_size": total_size}, "weight_map": dict(sorted(shards.items()))}
        with self._reporting():
            (self._draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def copy_companions(self, source: Path, dtype: str | None) -> None:
        """A file that the folder has already is the user's, and stays."""
        with self._reporting():
            for file in {x for pattern in COMPANIONS for x in source.glob(pattern) if x.is_file()}:
                if not (self.path / file.name).exists():
                    shutil.copyfile(file, self._draft / file.name)
            if dtype and (self._draft / "config.json").exists():
                _declare_dtype(self._draft / "config.json", dtype, source)

    def commit(self) -> None:
        with self._reporting(), contextlib.ExitStack() as undo:
            files = sorted(self._draft.iterdir(), key=lambda file: file.name in (SINGLE, INDEX))
            for file in files:
                _flush(file)
            self._require_vacant()
            if self.path.exists():  # What a loader looks for comes last.
                for file in files:
                    undo.callback(file.rename(self.path / file.name).unlink)
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._draft.rename(self.path)
            _flush(self.path)
            undo.pop_all()

    def close(self) -> None:
        shutil.rmtree(self._hidden, ignore_errors=True)

    def _require_vacant(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. Weights are exported to a folder.")
        if self.path.exists():
            others = [file for pattern in _OTHER_WEIGHTS for file in self.path.glob(pattern)]
            for file in [*weight_files(self.path), *others]:
                raise UsageError(
                    f"{self.path} already holds weights ({file.name}). Export to another folder."
                )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, safetensors.SafetensorError) as error:
            raise StorageError(f"Cannot export to {self.path}: {summarize(error)}") from error


def _declare_dtype(file: Path, dtype: str, source: Path) -> None:
    """Transformers would otherwise convert the weights back to the type that its config names."""
    try:
        config = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise DamageError(f"{source / file.name} is no JSON object: {error}") from None
    if stale := [key for key in ("dtype", "torch_dtype") if config.get(key, dtype) != dtype]:
        file.write_text(json.dumps(config | dict.fromkeys(stale, dtype), indent=2) + "\n")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
