"""Makes tensors of leaves, one shard at a time."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from schemagen.core import dtypes
from schemagen.core.errors import MismatchError, StateError, UsageError, listing, warn
from schemagen.core.inventory import Leaf
from schemagen.core.mappings.entries import Convert, Lora, Pad, Tensor
from schemagen.core.mappings.matching import Form, unaccounted
from schemagen.core.mappings.pairing import Pairing
from schemagen.core.mappings.resolution import Resolution, absent_ties, require_fit
from schemagen.core.paths import Path, spell
from schemagen.runtime import hosts
from schemagen.runtime.arrays import encodings, regions
from schemagen.runtime.arrays.progress import progress
from schemagen.runtime.arrays.rearranging import Block, bits
from schemagen.runtime.arrays.regions import Array, Region
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.published.headers import DTYPES
from schemagen.runtime.store.published.names import CONFIG, INDEX, SINGLE
from schemagen.runtime.weights.adapters import AdapterExport
from schemagen.runtime.weights.adjusting import as_published
from schemagen.runtime.weights.companions import updated_config
from schemagen.runtime.weights.folder import ExportFolder
from schemagen.runtime.weights.merging import Fetch, Merger
from schemagen.runtime.weights.original import Original
from schemagen.runtime.weights.settings import SOURCE_DTYPE, Settings, validate_dtype, validate_size

_EXPORTING = (Tensor, Lora, Pad, Convert)


def plan_export(resolution: Resolution, settings: Settings) -> "Export | AdapterExport":
    if not isinstance(settings.adapter, bool):
        raise UsageError(f"An export's `adapter` is True or False, not {settings.adapter!r}.")
    if settings.adapter:
        return AdapterExport(resolution, settings)
    return Export(resolution, settings)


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
        self.needed = resolution.pairings.keys() | resolution.factors()
        self._dtype = validate_dtype(settings)
        self._like: Original | None = None
        if settings.like is not None:
            self._like = Original(settings.like, resolution)
        self._forms = {name: self._form(name) for name in self._claims}
        if self._like:
            self._follow(self._like.forms, self._like.name)
            self._like.warn_of_narrowed(self._forms)
        if not self._claims:
            raise UsageError("The mapping pairs no leaf with a tensor, so nothing is exported.")
        idle = [repr(entry) for entry in resolution.unused if isinstance(entry, _EXPORTING)]
        if idle:
            warn(f"These entries match no leaf, so nothing is exported for them:{listing(idle)}")
        self._shards = _assign_to_files(self._forms, validate_size(settings.max_shard_size))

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
        merger = Merger(fetch, self._resolution, self._kernel_dtypes())
        merged = as_published(merger.fetch, self._resolution)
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
                if self._like:
                    self._like.note_exported(name, tensors[name])
                advance(tensors[name].nbytes)
            channel.first(lambda: opened().write_shard(file, tensors))

        try:
            channel.first(open_folder)
            with progress(f"Exporting to {directory}", total) as advance:
                for file in self._shards:
                    write_shard(file, advance)
            merger.warn_of_erased()
            if self._like:
                self._like.warn_of_stale_copies()
            channel.first(lambda: self._finish(opened(), total))
        finally:
            if folder is not None:
                folder.close()

    def _finish(self, folder: ExportFolder, total_size: int) -> None:
        if self._like:
            self._copy_companions(self._like, folder)
        if len(self._shards) == 1:
            folder.commit(last=SINGLE)
            return
        file_of = {}
        for file, names in self._shards.items():
            file_of.update(dict.fromkeys(names, file))
        weight_map = dict(sorted(file_of.items()))
        folder.write_json(INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
        folder.commit(last=INDEX)

    def _copy_companions(self, like: Original, folder: ExportFolder) -> None:
        """A file that the folder has already is the user's, and stays."""
        for name in like.companions.to_copy(present=folder.names_of_user()):
            file = like.companions.folder / name
            if name == CONFIG:
                dtype = self._new_dtype(like.forms)
                data = updated_config(file, dtype, is_dequantized=like.is_dequantized)
            else:
                data = file.require()
            folder.write(name, data)

    def _kernel_dtypes(self) -> dict[Path, str]:
        """The type that each adapted kernel is exported in."""
        exported = {}
        for name, form in self._forms.items():
            for pairing, _ in self._claims.get(name, ()):
                if pairing.leaf.path in self._resolution.adapters:
                    exported[pairing.leaf.path] = form.dtype
        return exported

    def _form(self, name: str) -> Form:
        pairings = [pairing for pairing, _ in self._claims[name]]
        leaves = [pairing.leaf for pairing in pairings]
        dtype, *other_dtypes = {self._exported_dtype(leaf, name) for leaf in leaves}
        if other_dtypes or dtype not in DTYPES.values():
            forms = listing([f"{spell(leaf.path)}: {leaf.form}" for leaf in leaves])
            raise UsageError(f"No safetensors type holds {name} as it is; pass `dtype=`:{forms}")
        return Form(pairings[0].shape, dtype)

    def _exported_dtype(self, leaf: Leaf, tensor: str) -> str:
        dtype = dtypes.PYTHON_SCALARS.get(leaf.dtype, leaf.dtype)
        if self._like and self._dtype == SOURCE_DTYPE:
            theirs = self._like.forms.get(tensor)
            if theirs is None:
                return dtype
            return theirs.dtype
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
            return self._like.read(name)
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
