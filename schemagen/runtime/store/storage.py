"""All use of Orbax's writer and of its files. Arrays are read in `arrays`."""

import asyncio
import concurrent.futures
import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath

from schemagen.core.documents import MANIFEST_FORMAT, MAX_BYTES, Json, parse_json
from schemagen.core.errors import DamageError, SchemagenError, StorageError, summarize
from schemagen.core.inventory import Leaf
from schemagen.core.layouts.base import array_name
from schemagen.runtime.state.kinds import to_path

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMIT_MARKER = "commit_success.txt"
STAGING_SUFFIX = ".orbax-checkpoint-tmp"

# Our key in the `custom_metadata` of a step, where it holds the manifest, and of each tree,
# where it tells a lost manifest from a checkpoint that never had one.
OUR_KEY = "schemagen"

# Chunks bound the memory that reading part of an array takes.
_CHUNK_BYTES = 32 * 2**20
_MAX_CHUNK_FACTOR = 2048
# Many files are written and synced side by side; Orbax's default, the maximum here, gives one.
_FILE_BYTES, _MAX_FILE_BYTES = 64 * 2**20, 2**31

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


class TreeFormat(NamedTuple):
    """What it takes to open the arrays of one item."""

    ocdbt: bool
    zarr3: bool
    stores_zeros: bool  # Older writers left out chunks that held only the fill value.
    ours: bool


def read_tree_format(item: epath.Path) -> TreeFormat:
    metadata = read_json(item / TREE_METADATA)
    custom = metadata.get("custom_metadata")
    ocdbt = metadata.get("use_ocdbt")
    ours = isinstance(custom, dict) and OUR_KEY in custom
    return TreeFormat(
        ocp.type_handlers.is_ocdbt_checkpoint(item) if ocdbt is None else bool(ocdbt),
        bool(metadata.get("use_zarr3")),
        bool(metadata.get("store_array_data_equal_to_fill_value")),
        ours,
    )


def read_tree_leaves(item: epath.Path) -> list[Leaf]:
    """The arrays of an item, by Orbax's own account."""
    with reading(item):
        stored = jax.tree.leaves_with_path(ocp.PyTreeCheckpointHandler().metadata(item).tree)
        key_types = _key_types(item)
        leaves = []
        for key_path, metadata in stored:
            path, dtype = to_path(key_path), getattr(metadata, "dtype", None)
            shape, name = tuple(getattr(metadata, "shape", None) or ()), str(dtype or "object")
            if array_name(path) in key_types:
                shape, name = shape[:-1], key_types[array_name(path)]
            elif isinstance(metadata, ocp.metadata.ScalarMetadata):
                name = {"int64": "int", "float64": "float"}.get(name, name)
            leaves.append(Leaf(path, shape, name, disk=path))
        return leaves


def _key_types(item: epath.Path) -> dict[str, str]:
    """Orbax's metadata shows a key as its data, and notes its implementation elsewhere."""
    file = next(iter((item / "array_metadatas").glob("process_*")), None)
    found = {}
    for entry in read_json(file)["array_metadatas"] if file else ():
        array = entry["array_metadata"]
        if impl := (array.get("ext_metadata") or {}).get("random_key_impl"):
            with contextlib.suppress(ValueError):  # Unknown to this JAX: it stays plain data.
                found[array["param_name"]] = str(jax.random.key_dtype(impl))
    return found


def save_args(tree: Any) -> Any:
    # Orbax cuts along divisors, so a long prime axis would fall apart into single elements.
    # Such an array stays whole, and since no chunk may exceed a file, the files grow to hold it.
    arrays, treedef = jax.tree.flatten(tree)
    chunk_sizes, file_size = [], _FILE_BYTES
    for array in arrays:
        shape = (
            array.sharding.shard_shape(array.shape) if isinstance(array, jax.Array) else array.shape
        )
        size = math.prod(shape) * array.dtype.itemsize
        divisible = size > _CHUNK_BYTES and all(map(_has_only_small_factors, shape))
        chunk_sizes.append(_CHUNK_BYTES if divisible else None)
        file_size = file_size if divisible else max(file_size, min(size, _MAX_FILE_BYTES))
    return ocp.args.PyTreeSave(
        tree,
        save_args=jax.tree.unflatten(
            treedef, [ocp.SaveArgs(chunk_byte_size=n) for n in chunk_sizes]
        ),
        ocdbt_target_data_file_size=file_size,
        custom_metadata={OUR_KEY: MANIFEST_FORMAT},
    )


def _has_only_small_factors(size: int) -> bool:
    for factor in range(2, _MAX_CHUNK_FACTOR):
        while size % factor == 0:
            size //= factor
    return size == 1


class TreeWriter:
    """Writes items with Orbax's PyTree handler. Committing the step is `Staging`'s job."""

    def __init__(self, compress: bool) -> None:
        # Without a byte limit Orbax writes all arrays in one transaction, which is much faster.
        # Without pinned transfers it shares the host copy that the checksums are taken from.
        base = ocp.BasePyTreeCheckpointHandler(
            use_compression=compress, enable_pinned_host_transfer=False
        )
        self._handler = ocp.PyTreeCheckpointHandler(handler_impl=base)
        self.handler_name: str = self._handler.typestr()

    def start(self, items: Mapping[epath.Path, Any]) -> Callable[[], None]:
        """Takes the values off the device. Returns a function that waits for this host's part."""

        async def start_all() -> list[Any]:
            saves = [self._handler.async_save(d, args=save_args(t)) for d, t in items.items()]
            return [future for futures in await asyncio.gather(*saves) for future in futures]

        futures = _run(start_all())

        def wait() -> None:
            with contextlib.ExitStack() as stack:  # Awaits every future, even if one fails.
                for future in futures:
                    stack.callback(future.result)

        return wait

    def finish(self, item: epath.Path) -> None:
        """On one host, once all have written: merges their parts."""
        self._handler.finalize(item)
        (item / COMMIT_MARKER).write_text("Checkpoint commit was successful")


def _run(coroutine: Any) -> Any:
    """Runs on a thread of its own, since a notebook's thread has an event loop already."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def commit(staging: epath.Path, final: epath.Path, handlers: Json, manifest: Json) -> None:
    """Writes the step's metadata, and commits it as Orbax does: by a rename or by a marker."""
    now = time.time_ns()
    metadata = {
        "item_handlers": handlers,
        "metrics": {},
        "performance_metrics": {},
        "init_timestamp_nsecs": now,
        "commit_timestamp_nsecs": now,
        "custom_metadata": {OUR_KEY: manifest},
    }
    text = json.dumps(metadata)
    if len(text) > MAX_BYTES:
        raise ValueError(f"the manifest is larger than the limit of {MAX_BYTES >> 20} MiB")
    (staging / STEP_METADATA).write_text(text)
    atomicity = ocp.path.atomicity
    protocol = (
        atomicity.CommitFileTemporaryPath
        if staging == final
        else atomicity.AtomicRenameTemporaryPath
    )
    _run(protocol(staging, final).finalize())
