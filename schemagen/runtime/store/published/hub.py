"""Downloads the weights of `hf://org/name[@revision]` into the Hub's own cache."""

import glob
import os
import re
from collections.abc import Sequence

from schemagen.core.errors import CheckpointNotFoundError, StorageError, UsageError, summarize
from schemagen.runtime.store.files import Directory, Place, locate
from schemagen.runtime.store.published.headers import read_index
from schemagen.runtime.store.published.names import INDEX, SINGLE

_URL = re.compile(r"hf://(?P<repo>[^@]+?)(?:@(?P<revision>.+?))?/?")
_SPELLING = "A model on the Hub reads hf://org/name[@revision]"


def is_on_hub(source: Directory) -> bool:
    return isinstance(source, str) and source.startswith("hf://")


def download(source: Directory, also: Sequence[str]) -> Place:
    """The local folder of the weights. `also` has patterns of other files to bring."""
    url = _URL.fullmatch(os.fspath(source))
    if url is None:
        raise UsageError(f"{_SPELLING}, not {source}.")
    repo, revision = url["repo"], url["revision"]
    # A repository may hold the same weights several times over, so only one set is fetched.
    folder = _fetch(repo, revision, [SINGLE, INDEX, *also])
    entries = folder.list() or {}
    if INDEX in entries:
        shards = set(read_index(folder / INDEX).values())
        _fetch(repo, revision, [glob.escape(shard) for shard in shards])
    elif SINGLE not in entries:
        folder = _fetch(repo, revision, ["*.safetensors", "*.safetensors.index.json"])
        if folder.list() is None:
            raise CheckpointNotFoundError(f"hf://{repo} holds no .safetensors file.")
    return folder


def _fetch(repo: str, revision: str | None, patterns: list[str]) -> Place:
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise UsageError(
            'hf:// needs huggingface_hub. Install it with: pip install "schemagen-jax[hf]"'
        ) from None
    try:
        folder = huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    except errors.HFValidationError as error:
        raise UsageError(f"{_SPELLING}. {error}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise CheckpointNotFoundError(
            f"The Hub has no {repo} at {revision or 'main'}, or it needs `hf auth login`."
        ) from error
    except Exception as error:  # Of whichever HTTP library this release of the Hub's uses.
        raise StorageError(f"Cannot download {repo}: {summarize(error)}") from error
    return locate(folder)
