"""The names of Orbax's files, and the errors of reaching them."""

import contextlib
from collections.abc import Iterator

from etils import epath

from schemagen.core.documents import MAX_BYTES, Json, parse_json
from schemagen.core.errors import DamageError, SchemagenError, StorageError, summarize

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMIT_MARKER = "commit_success.txt"
STAGING_SUFFIX = ".orbax-checkpoint-tmp"

# Our key in the `custom_metadata` of a step, where it holds the manifest, and of each tree,
# where it tells a lost manifest from a checkpoint that never had one.
OUR_KEY = "schemagen"

# What schemagen, MaxText and Orbax's managers call the item that holds the state.
MAIN_ITEMS = ("state", "items", "default")

# Statuses that say nothing about the stored bytes.
_UNREACHABLE = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
)


def is_remote(path: epath.Path) -> bool:
    return "://" in str(path)


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Tells damage, which a resume may fall back from, from storage that is out of reach."""
    try:
        yield
    except SchemagenError:
        raise
    except Exception as error:
        missing = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        unreachable = isinstance(error, OSError | MemoryError) and not missing
        if unreachable or str(error).startswith(_UNREACHABLE):
            raise StorageError(f"Cannot read {what}. {summarize(error)}") from error
        raise DamageError(f"{what} is damaged. {summarize(error)}") from error


@contextlib.contextmanager
def writing(what: str) -> Iterator[None]:
    try:
        yield
    except SchemagenError:
        raise
    except Exception as error:
        raise StorageError(f"Cannot {what}. {summarize(error)}") from error


def read_json(file: epath.Path) -> Json:
    with reading(file):
        if file.stat().length > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        document = parse_json(file.read_bytes())
        if not isinstance(document, dict):
            raise ValueError("it is no JSON object")
        return document


def keyed_store(root: epath.Path) -> Json:
    """TensorStore's spec of an OCDBT database, configured as Orbax configures it."""
    base = f"{root}/" if is_remote(root) else {"driver": "file", "path": f"{root}/"}
    config = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 10**8}
    return {"driver": "ocdbt", "base": base, "config": config, "assume_config": True}
