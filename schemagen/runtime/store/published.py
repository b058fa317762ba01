"""Finds published weights, and reads the headers of their files. No pickle is ever opened."""

import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import safetensors

from schemagen.core.errors import (
    CheckpointNotFoundError,
    DamageError,
    StorageError,
    UsageError,
    listing,
    summarize,
)
from schemagen.core.mappings.matching import Form
from schemagen.runtime.store.files import Directory

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {
    **{f"{x[0].upper()}{bits}": f"{x}{bits}" for x in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}

_HUB = re.compile(r"hf://(?P<repo>[^@]+?)(?:@(?P<revision>.+?))?/?")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_MAX_INDEX_BYTES = 100 << 20


class Stored(NamedTuple):
    form: Form
    file: Path
    offset: int


class Published(NamedTuple):
    folder: Path
    tensors: Mapping[str, Stored]

    @property
    def forms(self) -> dict[str, Form]:
        return {name: stored.form for name, stored in self.tensors.items()}


def weight_files(folder: Path) -> list[Path]:
    suffixes = (".safetensors", ".safetensors.index.json")
    return sorted(file for file in folder.iterdir() if file.name.lower().endswith(suffixes))


def is_published(source: Directory) -> bool:
    """Whether it names safetensors files, as opposed to a checkpoint."""
    if not isinstance(source, str | os.PathLike):
        return False
    text = os.fspath(source)
    if "://" in text:
        return text.startswith("hf://")
    path = Path(text).expanduser()
    if not (os.path.isdir(path) and os.access(path, os.R_OK)):
        return text.lower().endswith((".safetensors", ".safetensors.index.json"))
    names = os.listdir(path)
    is_run = any(name.isdigit() or name.endswith("_METADATA") for name in names)
    return not is_run and bool(weight_files(path))


def local_path(place: Directory) -> Path:
    if not isinstance(place, str | os.PathLike) or not os.fspath(place):
        raise UsageError(f"Expected the path of some weights, not {place!r}.")
    if "://" in os.fspath(place):
        raise UsageError(f"Weights lie on a local or mounted disk, and {place} is on neither.")
    return Path(place).expanduser().absolute()


def open_published(source: Directory, also: Sequence[str] = ()) -> Published:
    """`also` has patterns of other files that a download should bring."""
    on_hub = _HUB.fullmatch(source) if isinstance(source, str) else None
    path = _download(on_hub["repo"], on_hub["revision"], also) if on_hub else local_path(source)
    try:
        file = _choose_file(path, source) if path.is_dir() else path
        if not file.is_file():
            raise CheckpointNotFoundError(f"There are no weights at {source}: it does not exist.")
        is_index = file.name.lower().endswith(".json")
        return Published(file.parent, _read_shards(file) if is_index else _read_header(file))
    except OSError as error:
        raise StorageError(f"Cannot read {source}: {summarize(error)}") from error


def _choose_file(folder: Path, source: Directory) -> Path:
    files = weight_files(folder)
    usual = [file for file in files if file.name in (SINGLE, INDEX)]
    files = usual or [file for file in files if file.suffix.lower() == ".json"] or files
    if len(files) > 1:
        names = listing([file.name for file in files], 8)
        raise UsageError(f"{source} holds several weight files and no one index. Pass one:{names}")
    if files:
        return files[0]
    for file in sorted(folder.iterdir()):
        if file.suffix.lower() in _PICKLES:
            raise _pickle_error(file)
    raise CheckpointNotFoundError(f"{source} holds no .safetensors file.")


def _pickle_error(file: Path) -> UsageError:
    return UsageError(
        f"{file} is a pickle, which can run any code and is never loaded. "
        "Convert it to safetensors first."
    )


def _refuse_stand_ins(file: Path) -> None:
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise DamageError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if start[8:9] != b"{" and re.match(rb"PK\x03\x04|\x80[\x02-\x05]", start):
        raise _pickle_error(file)


def _read_header(file: Path) -> dict[str, Stored]:
    _refuse_stand_ins(file)
    try:
        with safetensors.safe_open(file, "numpy"):  # Checks the header against the file's size.
            pass
    except safetensors.SafetensorError as error:
        raise DamageError(f"{file} is truncated, or is no safetensors file: {error}") from None
    # The library copies whole tensors and tells no offsets, so a host could not read only its part.
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell()
    header.pop("__metadata__", None)
    return {
        name: Stored(
            Form(tuple(x["shape"]), DTYPES.get(x["dtype"], x["dtype"])),
            file,
            start + x["data_offsets"][0],
        )
        for name, x in header.items()
    }


def _read_index(index: Path) -> dict[str, str]:
    _refuse_stand_ins(index)
    if index.stat().st_size > _MAX_INDEX_BYTES:
        raise DamageError(f"{index} is over {_MAX_INDEX_BYTES >> 20} MiB, too large for an index.")
    try:
        shards = dict(json.loads(index.read_bytes())["weight_map"])
        paths = {shard: PurePosixPath(shard) for shard in shards.values()}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(f"{index} is no index with a weight_map: {summarize(error)}") from None
    for shard, path in paths.items():
        if path.is_absolute() or ".." in path.parts or "\\" in shard:
            raise DamageError(f"{index} names {shard!r}, which lies outside its folder.")
    return shards


def _read_shards(index: Path) -> dict[str, Stored]:
    shards, tensors = _read_index(index), dict[str, Stored]()
    for shard in dict.fromkeys(shards.values()):
        if not (index.parent / shard).is_file():
            raise DamageError(f"{index} names the shard {shard!r}, which is missing.")
        for name, stored in _read_header(index.parent / shard).items():
            if shards.get(name, shard) == shard:
                tensors[name] = stored
    if lacking := [f"{name} in {shard}" for name, shard in shards.items() if name not in tensors]:
        raise DamageError(f"{index} lists tensors that its shards lack:{listing(lacking)}", lacking)
    return tensors


def _download(repo: str, revision: str | None, also: Sequence[str]) -> Path:
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise UsageError(
            'hf:// needs huggingface_hub. Install it with: pip install "schemagen-jax[hf]"'
        ) from None

    def fetch(*patterns: str) -> Path:
        options = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}
        try:
            return Path(huggingface_hub.snapshot_download(repo, revision=revision, **options))  # type: ignore[call-overload]
        except errors.HFValidationError as error:
            raise UsageError(
                f"A model on the Hub reads hf://org/name[@revision]. {error}"
            ) from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise CheckpointNotFoundError(
                f"The Hub has no {repo} at {revision or 'main'}, or it needs `hf auth login`."
            ) from error
        except Exception as error:  # Of whichever HTTP library this release of the Hub's uses.
            raise StorageError(f"Cannot download {repo}: {summarize(error)}") from error

    # A repository may hold the same weights several times over, so only one set is fetched.
    folder = fetch(SINGLE, INDEX, *also)
    if (folder / INDEX).is_file():
        fetch(*map(glob.escape, set(_read_index(folder / INDEX).values())))
    elif not (folder / SINGLE).is_file():
        folder = fetch("*.safetensors", "*.safetensors.index.json")
        if not folder.is_dir():
            raise CheckpointNotFoundError(f"hf://{repo} holds no .safetensors file.")
    return folder
