"""Makes tensors of leaves, one shard at a time."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemagen.core import dtypes
from schemagen.core.errors import MismatchError, StateError, UsageError, listing, warn
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import Lora, Tensor
from schemagen.core.mappings.matching import Form, unaccounted
from schemagen.core.mappings.pairing import Pairing
from schemagen.core.mappings.resolution import Resolution, require_fit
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
from schemagen.runtime.store.readers.safetensors import read_tensor
from schemagen.runtime.weights.folder import COMPANIONS, ExportFolder

Fetch = Callable[[Leaf, Region], Array]

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMGT])(I?)B\s*")


class Settings(NamedTuple):
    dtype: object = None
    like: Directory | None = None
    max_shard_size: int | str = "5GB"


class Export:
    """Creating one checks all that can be checked without reading an array."""

    def __init__(self, resolution: Resolution, settings: Settings) -> None:
        require_fit(resolution.problems, "the state")
        self._resolution, self._claims = resolution, resolution.by_tensor()
        self._dtype = _validate_dtype(settings.dtype)
        self._forms = {name: self._form(name) for name in self._claims}
        self._like: Published | None = None
        if settings.like is not None:
            self._like = open_published(settings.like, COMPANIONS)
            self._follow(self._like.forms, str(settings.like))
        if not self._claims:
            raise UsageError("The mapping pairs no leaf with a tensor, so nothing is exported.")
        if idle := [repr(entry) for entry in resolution.unused if isinstance(entry, Tensor | Lora)]:
            warn(f"These entries match no leaf, so nothing is exported for them:{listing(idle)}")
        self._shards = _cut(self._forms, _validate_size(settings.max_shard_size))

    def by_whole_leaves(self, read: Callable[[Leaf], Array]) -> Fetch:
        """For a source that gives only whole leaves. It keeps those of one tensor."""
        cached = functools.lru_cache(max(map(len, self._claims.values())))(read)
        return lambda leaf, region: cached(leaf)[regions.to_index(region)]

    def write(self, directory: Directory, fetch: Fetch, channel: hosts.Channel) -> None:
        """Every host makes the tensors, since that may gather; the first one writes them."""
        folders: list[ExportFolder] = []
        factor = functools.cache(lambda x: fetch(x, regions.whole(x.shape)).astype(np.float32))
        total = sum(dtypes.byte_size(*form) for form in self._forms.values())

        def write_shard(file: str, names: Sequence[str], advance: Callable[[int], None]) -> None:
            tensors = {}
            for name in names:
                tensors[name] = self._tensor(name, fetch, factor)
                advance(tensors[name].nbytes)
            channel.first(lambda: folders[0].write_shard(file, tensors))

        def finish() -> None:
            if len(self._shards) > 1:
                shards = {name: file for file, names in self._shards.items() for name in names}
                folders[0].write_index(shards, total)
            if self._like:
                folders[0].copy_companions(self._like.folder, self._new_dtype(self._like.forms))
            folders[0].commit()

        try:
            channel.first(lambda: folders.append(ExportFolder(directory)))
            with progress(f"Exporting to {directory}", total) as advance:
                for file, names in self._shards.items():
                    write_shard(file, names, advance)
            channel.first(finish)
        finally:
            for folder in folders:
                folder.close()

    def _form(self, name: str) -> Form:
        leaves = [pairing.leaf for pairing, _ in self._claims[name]]
        held = (dtypes.PYTHON_SCALARS.get(leaf.dtype, leaf.dtype) for leaf in leaves)
        first, *others = {self._dtype if self._dtype and dtypes.is_floating(x) else x for x in held}
        if others or first not in DTYPES.values():
            forms = listing([f"{spell(leaf.path)}: {leaf.form}" for leaf in leaves])
            raise UsageError(f"No safetensors type holds {name} as it is; pass `dtype=`:{forms}")
        return Form(self._claims[name][0][0].shape, first)

    def _follow(self, theirs: Mapping[str, Form], where: str) -> None:
        """Takes over the skipped tensors, and leaves out the tied ones that the source does."""
        require_fit(unaccounted(self._resolution, theirs), where)
        for tied in self._resolution.pairings.values():
            absent = [x for x in tied if not any(name in theirs for name in x.tensors.values())]
            for pairing in absent if len(absent) < len(tied) else ():
                for name in pairing.tensors.values():
                    if len(self._claims[name]) == 1:  # Else another leaf needs it.
                        del self._forms[name]
        if odd := [
            x for x, ours in self._forms.items() if x not in theirs or theirs[x].shape != ours.shape
        ]:
            warn(
                f"The config of {where} may not fit, as these are new or resized:{listing(odd, 8)}"
            )
        self._forms |= {name: form for name, form in theirs.items() if name not in self._claims}

    def _new_dtype(self, theirs: Mapping[str, Form]) -> str | None:
        """The widest floating type, if the export changes the type of any tensor."""
        ours = {name: form.dtype for name, form in self._forms.items() if name in self._claims}
        if all(name not in theirs or theirs[name].dtype == dtype for name, dtype in ours.items()):
            return None
        return max(
            filter(dtypes.is_floating, ours.values()), key=dtypes.BITS.__getitem__, default=None
        )

    def _tensor(self, name: str, fetch: Fetch, factor: Callable[[Leaf], Array]) -> Array:
        if self._like and name not in self._claims:
            return read_tensor(name, self._like.tensors[name])
        shape, dtype = self._forms[name]
        versions: dict[int, tuple[Pairing, Array]] = {}  # Each entry makes the whole tensor.
        for pairing, index in self._claims[name]:
            block = Block.of_tensor(pairing, index)
            empty = np.empty(shape, encodings.numpy_dtype(dtype))
            _, tensor = versions.setdefault(id(pairing.entry), (pairing, empty))
            piece = self._merged(pairing.leaf, block.region, fetch, factor)
            try:
                piece = encodings.convert(piece, tensor.dtype, lossy=True)
            except OverflowError as error:
                raise StateError(f"Cannot export {spell(pairing.leaf.path)}: {error}.") from None
            if piece.size:
                block.in_tensor(bits(tensor))[...] = dict(block.in_leaf(bits(piece)))[name]
        (first, tensor), *tied = versions.values()
        for other, version in tied:
            if not np.array_equal(bits(tensor), bits(version)):
                both = f"{spell(first.leaf.path)} and {spell(other.leaf.path)}"
                problem = f"{both} differ, but the mapping ties both to {name}"
                raise MismatchError(f"{problem}. Give each a tensor of its own.", [problem])
        return tensor

    def _merged(
        self, leaf: Leaf, region: Region, fetch: Fetch, factor: Callable[[Leaf], Array]
    ) -> Array:
        piece = fetch(leaf, region)
        for a, b, scale, batch in self._resolution.adapters.get(leaf.path, ()):
            first, second = (factor(x)[regions.to_index(region[:batch])] for x in (a, b))
            outer, rank = first.shape[:batch], a.shape[-1]
            product = first.reshape(*outer, -1, rank) @ second.reshape(*outer, rank, -1)
            index = regions.to_index(regions.whole(outer) + region[batch:])
            update = product.reshape(*outer, *leaf.shape[batch:])[index]
            wide = np.float64 if piece.dtype == np.float64 else np.float32
            piece = piece.astype(wide) + np.float32(scale) * update
        return piece


def _cut(forms: Mapping[str, Form], limit: float) -> dict[str, list[str]]:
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
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": x for n, x in enumerate(shards, 1)}


def _validate_dtype(dtype: object) -> str | None:
    name, known = (
        str(getattr(dtype, "__name__", dtype)),
        [*filter(dtypes.is_floating, DTYPES.values())],
    )
    if dtype is not None and name not in known:
        raise UsageError(f"`dtype` is one of {', '.join(known)}, not {name!r}.")
    return None if dtype is None else name


def _validate_size(size: int | str) -> float:
    if isinstance(size, str) and (found := _SIZE.fullmatch(size.upper())):
        return float(found[1]) * math.pow(1024 if found[3] else 1000, "KMGT".index(found[2]) + 1)
    if isinstance(size, str) and size.isdecimal():
        size = int(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
        raise UsageError(f'`max_shard_size` is a number of bytes or such as "2GB", not {size!r}.')
    return size
