"""Downloads the weights of `hf://org/name[/sub/folder][@revision]` into the Hub's own cache."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from schemagen.errors import (
    CheckpointNotFoundError,
    StorageError,
    UsageError,
    how_to_install,
    summarize,
)
from schemagen.storage.files import Directory, StoragePath, locate
from schemagen.weights.published.headers import read_index
from schemagen.weights.published.names import CONFIG, INDEX, SINGLE

_URL = re.compile(
    r"hf://(?P<repo>[^@/]+(?:/[^@/]+)?)(?:/(?P<subfolder>[^@]+?))?/?(?:@(?P<revision>.+?))?/?"
)
_SPELLING = "A model on the Hub reads hf://org/name[/sub/folder][@revision]"


class Address(NamedTuple):
    """The parts of an `hf://` URL."""

    repo: str
    subfolder: str  # Empty for the top of the repository.
    revision: str | None


def is_on_hub(source: Directory) -> bool:
    """Returns whether `source` is an `hf://` URL."""
    return isinstance(source, str) and source.startswith("hf://")


def download(source: Directory, also: Sequence[str] = ()) -> StoragePath:
    """Downloads a model's weights and config, and returns their local folder.

    `also` has patterns of other files to download.
    """
    address = parse(os.fspath(source))
    # A repository may hold the same weights several times over, so only one set is fetched.
    folder = _fetch(address, [SINGLE, INDEX, CONFIG, *also])
    entries = folder.list() or {}
    if INDEX in entries:
        shards = set(read_index(folder / INDEX).values())
        _fetch(address, [glob.escape(shard) for shard in shards])
    elif SINGLE not in entries:
        folder = _fetch(address, ["*.safetensors", "*.safetensors.index.json"])
        if folder.list() is None:
            raise CheckpointNotFoundError(f"{source} holds no .safetensors file.")
    return folder


def download_files(source: Directory, patterns: Sequence[str]) -> StoragePath:
    """Downloads the config and the files that match, and returns their local folder.

    Subfolders are searched only if a pattern has a `/`.
    """
    ignored = [] if any("/" in pattern for pattern in patterns) else ["*/*"]
    # huggingface_hub complains if nothing matches, so the config is always requested.
    return _fetch(parse(os.fspath(source)), [CONFIG, *patterns], ignored)


def literal(name: str) -> str:
    """Returns a download pattern that matches only this name."""
    return glob.escape(name)


def parse(source: str) -> Address:
    """Splits an `hf://` URL into its parts, or raises UsageError."""
    url = _URL.fullmatch(source)
    if url is None:
        raise UsageError(f"{_SPELLING}, not {source}.")
    subfolder = url["subfolder"] or ""
    if subfolder and {"", ".", ".."} & set(subfolder.split("/")):
        raise UsageError(f"{_SPELLING}, not {source}.")
    return Address(url["repo"], subfolder, url["revision"])


def _fetch(address: Address, patterns: list[str], ignored: Sequence[str] = ("*/*",)) -> StoragePath:
    """Downloads the files that match, by default from no subfolder, and returns their folder."""
    repo, subfolder, revision = address
    escaped = glob.escape(subfolder)
    wanted = [posixpath.join(escaped, pattern) for pattern in patterns]
    unwanted = [posixpath.join(escaped, pattern) for pattern in ignored]
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise UsageError(
            f"hf:// needs the package huggingface_hub. {how_to_install('hf')}"
        ) from None
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
    except errors.HFValidationError as error:
        raise UsageError(f"{_SPELLING}. {error}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise CheckpointNotFoundError(
            f"The Hub has no {repo} at {revision or 'main'}, or it needs `hf auth login`."
        ) from error
    except Exception as error:  # The HTTP library, and so the error, varies by release.
        raise StorageError(f"Cannot download {repo}: {summarize(error)}") from error
    return locate(folder) / subfolder
