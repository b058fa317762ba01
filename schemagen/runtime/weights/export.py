"""Makes tensors of leaves, one shard at a time."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from schemagen.core import dtypes
from schemagen.core.errors import MismatchError, StateError, UsageError, listing, warn
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import Convert, Lora, Pad, Tensor
from schemagen.core.mappings.matching import Form, unaccounted
from schemagen.core.mappings.pairing import Pairing
from schemagen.core.mappings.resolution import Adapter, Resolution, absent_ties, require_fit
from schemagen.core.paths import spell
from schemagen.runtime import hosts
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.progress import progress
from schemagen.runtime.arrays.rearranging import Block, bits
from schemagen.runtime.arrays.regions import Array, Region
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.published import Published, open_published
from schemagen.runtime.store.published.headers import DTYPES
from schemagen.runtime.store.published.names import SINGLE
from schemagen.runtime.store.readers.tensors import read_tensor
from schemagen.runtime.weights.adjusting import as_published
from schemagen.runtime.weights.folder import COMPANIONS, ExportFolder

Fetch = Callable[[Leaf, Region], Array]

_EXPORTING = (Tensor, Lora, Pad, Convert)
_SIZE = re.compile(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?P<prefix>[KMGT])(?P<binary>I?)B\s*")


class Settings(NamedTuple):
    dtype: object = None
    like: Directory | None = None
    max_shard_size: int | str = "5GB"


class _Version(NamedTuple):
    """A tensor as one entry of the mapping makes it. Tied entries must all make the same."""

    first_leaf: Leaf
    tensor: Array


class Export:
    """Creating one checks all that can be checked without reading an array."""

    def __init__(self, resolution: Resolution, settings: Settings) -> None:
        require_fit(resolution.problems, "the state")
        self._resolution = resolution
        self._claims = resolution.by_tensor()
        self._dtype = _validate_dtype(settings.dtype)
        self._forms = {name: self._form(name) for name in self._claims}
        self._like: Published | None = None
        if settings.like is not None:
            self._like = open_published(settings.like, COMPANIONS)
            self._follow(self._like.forms, str(settings.like))
        if not self._claims:
            raise UsageError("The mapping pairs no leaf with a tensor, so nothing is exported.")
        idle = [repr(entry) for entry in resolution.unused if isinstance(entry, _EXPORTING)]
        if idle:
            warn(f"These entries match no leaf, so nothing is exported for them:{listing(idle)}")
        self._shards = _assign_to_files(self._forms, _validate_size(settings.max_shard_size))

    def by_whole_leaves(self, read: Callable[[Leaf], Array]) -> Fetch:
        """For a source that gives only whole leaves. It keeps those of one tensor."""
        most_leaves = max(len(claims) for claims in self._claims.values())
        cached_read = functools.lru_cache(most_leaves)(read)

        def fetch(leaf: Leaf, region: Region) -> Array:
            piece: Array = cached_read(leaf)[regions.to_index(region)]
            return piece

        return fetch

    def write(self, directory: Directory, fetch: Fetch, channel: hosts.Channel) -> None:
        """Every host makes the tensors, since that may gather; the first one writes them."""
        folder: ExportFolder | None = None  # Only the first host opens it.
        merged = as_published(_with_adapters(fetch, self._resolution), self._resolution)
        total = sum(dtypes.byte_size(*form) for form in self._forms.values())

        def open_folder() -> None:
            nonlocal folder
            folder = ExportFolder(directory)

        def opened() -> ExportFolder:
            assert folder is not None
            return folder

        def write_shard(file: str, advance: Callable[[int], None]) -> None:
            tensors = {}
            for name in self._shards[file]:
                tensors[name] = self._tensor(name, merged)
                advance(tensors[name].nbytes)
            channel.first(lambda: opened().write_shard(file, tensors))

        try:
            channel.first(open_folder)
            with progress(f"Exporting to {directory}", total) as advance:
                for file in self._shards:
                    write_shard(file, advance)
            channel.first(lambda: self._finish(opened(), total))
        finally:
            if folder is not None:
                folder.close()

    def _finish(self, folder: ExportFolder, total_size: int) -> None:
        if len(self._shards) > 1:
            file_of = {}
            for file, names in self._shards.items():
                file_of.update(dict.fromkeys(names, file))
            folder.write_index(file_of, total_size)
        if self._like:
            folder.copy_companions(self._like.folder, self._new_dtype(self._like.forms))
        folder.commit()

    def _form(self, name: str) -> Form:
        pairings = [pairing for pairing, _ in self._claims[name]]
        leaves = [pairing.leaf for pairing in pairings]
        dtype, *other_dtypes = {self._exported_dtype(leaf) for leaf in leaves}
        if other_dtypes or dtype not in DTYPES.values():
            forms = listing([f"{spell(leaf.path)}: {leaf.form}" for leaf in leaves])
            raise UsageError(f"No safetensors type holds {name} as it is; pass `dtype=`:{forms}")
        return Form(pairings[0].shape, dtype)

    def _exported_dtype(self, leaf: Leaf) -> str:
        dtype = dtypes.PYTHON_SCALARS.get(leaf.dtype, leaf.dtype)
        if self._dtype and dtypes.is_floating(dtype):
            return self._dtype
        return dtype

    def _follow(self, theirs: Mapping[str, Form], where: str) -> None:
        """Takes over the skipped tensors, and leaves out the tied ones that the source does."""
        require_fit(unaccounted(self._resolution, theirs), where)
        for tied in self._resolution.pairings.values():
            for pairing in absent_ties(tied, theirs):
                self._leave_out(pairing)
        changed = []
        for name, form in self._forms.items():
            if name not in theirs or theirs[name].shape != form.shape:
                changed.append(name)
        if changed:
            names = listing(changed, 8)
            warn(f"The config of {where} may not fit, as these are new or resized:{names}")
        for name, form in theirs.items():
            if name not in self._claims:
                self._forms[name] = form

    def _leave_out(self, pairing: Pairing) -> None:
        for name in pairing.tensors.values():
            if len(self._claims[name]) == 1:  # Else another leaf needs it.
                del self._forms[name]

    def _new_dtype(self, theirs: Mapping[str, Form]) -> str | None:
        """The widest floating type, if the export changes the type of any tensor."""
        ours = {name: form.dtype for name, form in self._forms.items() if name in self._claims}
        if all(name not in theirs or theirs[name].dtype == dtype for name, dtype in ours.items()):
            return None
        floating = filter(dtypes.is_floating, ours.values())
        return max(floating, key=lambda dtype: dtypes.BITS[dtype], default=None)

    def _tensor(self, name: str, fetch: Fetch) -> Array:
        if self._like and name not in self._claims:
            return read_tensor(name, self._like.tensors[name])
        form = self._forms[name]
        versions: dict[int, _Version] = {}  # By the id of the entry.
        for pairing, index in self._claims[name]:
            entry = id(pairing.entry)
            if entry not in versions:
                empty = np.empty(form.shape, encodings.numpy_dtype(form.dtype))
                versions[entry] = _Version(pairing.leaf, empty)
            tensor = versions[entry].tensor
            block = Block.of_tensor(pairing, index)
            piece = fetch(pairing.leaf, block.region)
            try:
                piece = encodings.convert(piece, tensor.dtype, lossy=True)
            except OverflowError as error:
                raise StateError(f"Cannot export {spell(pairing.leaf.path)}: {error}.") from None
            if piece.size:
                parts = dict(block.in_leaf(bits(piece)))
                block.in_tensor(bits(tensor))[...] = parts[name]
        first, *tied = versions.values()
        for other in tied:
            _require_same(name, first, other)
        return first.tensor


def _require_same(name: str, first: _Version, second: _Version) -> None:
    if not np.array_equal(bits(first.tensor), bits(second.tensor)):
        both = f"{spell(first.first_leaf.path)} and {spell(second.first_leaf.path)}"
        problem = f"{both} differ, but the mapping ties both to {name}"
        raise MismatchError(f"{problem}. Give each a tensor of its own.", [problem])


def _with_adapters(fetch: Fetch, resolution: Resolution) -> Fetch:
    """As `fetch`, but with its LoRA adapters merged into each kernel."""

    @functools.cache
    def factor(leaf: Leaf) -> Array:
        return fetch(leaf, regions.whole(leaf.shape)).astype(np.float32)

    def fetch_merged(leaf: Leaf, region: Region) -> Array:
        piece = fetch(leaf, region)
        for adapter in resolution.adapters.get(leaf.path, ()):
            update = _adapter_product(adapter, leaf, region, factor)
            if piece.dtype != np.float64:
                piece = piece.astype(np.float32)
            piece = piece + np.float32(adapter.scale) * update
        return piece

    return fetch_merged


def _adapter_product(
    adapter: Adapter, kernel: Leaf, region: Region, factor: Callable[[Leaf], Array]
) -> Array:
    """`a @ b` in the kernel's shape, for one region of it. Only that region's layers are made."""
    batch = adapter.batch
    layers = regions.to_index(region[:batch])
    a = factor(adapter.a)[layers]
    b = factor(adapter.b)[layers]
    layer_shape = a.shape[:batch]
    rank = adapter.a.shape[-1]
    product = a.reshape(*layer_shape, -1, rank) @ b.reshape(*layer_shape, rank, -1)
    product = product.reshape(*layer_shape, *kernel.shape[batch:])
    within_layers = regions.to_index(regions.whole(layer_shape) + region[batch:])
    return np.asarray(product[within_layers])


def _assign_to_files(forms: Mapping[str, Form], limit: float) -> dict[str, list[str]]:
    """The tensors of each file. One that is over the limit gets a file to itself."""
    shards: list[list[str]] = []
    used = math.inf
    for name, form in forms.items():
        size = dtypes.byte_size(*form)
        if used + size > limit:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    if len(shards) == 1:
        return {SINGLE: shards[0]}
    files = {}
    for number, names in enumerate(shards, 1):
        files[f"model-{number:05}-of-{len(shards):05}.safetensors"] = names
    return files


def _validate_dtype(dtype: object) -> str | None:
    if dtype is None:
        return None
    name = str(getattr(dtype, "__name__", dtype))
    known = list(filter(dtypes.is_floating, DTYPES.values()))
    if name not in known:
        raise UsageError(f"`dtype` is one of {', '.join(known)}, not {name!r}.")
    return name


def _validate_size(size: int | str) -> float:
    if isinstance(size, str):
        match = _SIZE.fullmatch(size.upper())
        if match:
            base = 1024 if match["binary"] else 1000
            power = "KMGT".index(match["prefix"]) + 1
            return float(match["number"]) * math.pow(base, power)
        if size.isdecimal():
            size = int(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
        raise UsageError(f'`max_shard_size` is a number of bytes or such as "2GB", not {size!r}.')
    return size
