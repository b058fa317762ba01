"""Plans an export, and writes the leaves of a whole model as tensors, one shard at a time.

The *original* is the published model that `like=` names. A *skipped* tensor is one of the
original's that a `Skip` entry matches, and is copied from there.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from schemagen import hosts
from schemagen.arrays import encodings, regions
from schemagen.arrays.regions import Array, Region
from schemagen.errors import MismatchError, StateError, UsageError, listing, warn
from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf
from schemagen.plan.mappings import Lora, Tensor
from schemagen.plan.paths import Path, format_path
from schemagen.storage.files import Directory, StoragePath
from schemagen.threads import progress
from schemagen.weights.export.companions import SETTINGS, matches
from schemagen.weights.export.folder import ExportFolder, dtype_in_config, updated_config
from schemagen.weights.export.lora import AdapterExport, Fetch, Merger, by_whole_leaves
from schemagen.weights.export.options import (
    SOURCE_DTYPE,
    ExportOptions,
    as_texts,
    lacking_leaves,
    parse_leave_out,
    require_allowed,
    validate_dtype,
    validate_size,
    without,
)
from schemagen.weights.export.original import Original
from schemagen.weights.mapping.matching import Form, unaccounted
from schemagen.weights.mapping.pairing import Pairing
from schemagen.weights.mapping.resolution import Resolution, absent_ties, require_fit
from schemagen.weights.published.headers import DTYPES
from schemagen.weights.published.names import CONFIG, INDEX, SINGLE
from schemagen.weights.transforms import Block, Conversion, bits

_MAX_LOST_SHARE = 0.1  # Of an adapter's update. Not 0, as rounding to 16 bits always loses some.


def plan_export(
    resolution: Resolution, options: ExportOptions, once_trained: Set[Path] = frozenset()
) -> "Export | AdapterExport":
    """Returns a checked export of the whole model, or of its adapter if `options` say so."""
    if not isinstance(options.adapter, bool):
        raise UsageError(f"An export's `adapter` is True or False, not {options.adapter!r}.")
    if options.adapter:
        return AdapterExport(resolution, options, once_trained)
    return Export(resolution, options, once_trained)


class _Version(NamedTuple):
    """A tensor as one entry of the mapping makes it. Tied entries must all make the same."""

    first_leaf: Leaf
    tensor: Array


class Export:
    """An export of a whole model, with any LoRA factors merged into their kernels.

    Creating one runs every check that does not need the state's values.
    """

    def __init__(
        self, resolution: Resolution, options: ExportOptions, once_trained: Set[Path]
    ) -> None:
        self._leave_out = parse_leave_out(options, resolution)
        if options.like is None:  # With `like=` no tensor is dropped, as its loader needs all.
            resolution = without(resolution, self._leave_out)
        require_fit(resolution.problems, "the state")
        self._resolution = resolution
        self._claims = resolution.by_tensor()
        self.needed = resolution.pairings.keys() | resolution.factors()
        # The most leaves that make up one tensor, and so how many are worth caching.
        self.leaves_at_once = max(map(len, self._claims.values()), default=0)
        self._dtype = validate_dtype(options)
        self._shard_size = validate_size(options.max_shard_size)
        also = as_texts(options.also, "also")
        self._like: Original | None = None
        if options.like is not None:
            self._like = Original(options.like, resolution, also)
        elif also:
            raise UsageError("`also` names more files of `like=`, so pass that too.")
        self._forms = {name: self._form(name) for name in self._claims}
        self._is_widened = False
        if self._like:
            self._follow(self._like.forms, self._like.name)
        if not self._claims:
            raise UsageError("The mapping pairs no leaf with a tensor, so nothing is exported.")
        lacking = lacking_leaves(resolution, once_trained, self.needed)
        advice = "Give each a Tensor in the schema's `Options(mappings=...)`."
        require_allowed(lacking, self._leave_out, advice)
        idle = [repr(entry) for entry in resolution.unused if isinstance(entry, Tensor | Lora)]
        if idle:
            warn(f"These entries match no leaf, so nothing is exported for them:{listing(idle)}")

    def write(
        self,
        directory: Directory,
        fetch: Fetch,
        channel: hosts.Channel,
        sources: Sequence[StoragePath] = (),
    ) -> None:
        """Writes the tensors to `directory`, along with the files copied from `like=`.

        Every host makes the tensors, since that may gather arrays, but only the first writes.
        Only those who can read all of `sources` can read the written files.
        """
        folder = channel.each(lambda: ExportFolder(directory))
        merger = Merger(fetch, self._resolution)
        merged = _as_published(merger.fetch, self._resolution, self.leaves_at_once)
        self._keep_updates(merger)
        configs: dict[str, bytes] = {}
        if self._like:
            self._require_no_stale_copy(self._like, merged)
            configs = channel.on_host_0(
                functools.partial(self._updated_configs, self._like, folder)
            )
            sources = [*sources, *self._like.private_files]
        shards = _assign_to_files(self._forms, self._shard_size)
        total = sum(dtypes.byte_size(*form) for form in self._forms.values())

        def write_shard(file: str, advance: Callable[[int], None]) -> None:
            tensors = {}
            for name in shards[file]:
                tensors[name] = self._tensor(name, merged)
                advance(tensors[name].nbytes)
            channel.on_host_0(lambda: folder.write_shard(file, tensors))

        try:
            channel.on_host_0(lambda: folder.begin(sources))
            with progress(f"Exporting to {directory}", total) as advance:
                for file in shards:
                    write_shard(file, advance)
            if self._like:
                channel.on_host_0(functools.partial(self._like.copy_companions, folder, configs))
            channel.on_host_0(lambda: _commit(folder, shards, total))
        finally:
            folder.close()
        if self._like:
            self._like.warn_of_narrowed(self._forms)
            self._like.name_what_is_left()

    def _keep_updates(self, merger: Merger) -> None:
        """Widens the export to float32 if rounding would lose much of an adapter's update.

        If the user named a dtype, it warns instead.
        """
        lost = {}
        for path in self._resolution.adapters:
            pairing = self._resolution.pairings[path][0]
            leaf = pairing.leaf
            dtype = self._exported_dtype(leaf, next(iter(pairing.tensors.values())))
            if dtypes.BITS[dtype] < 32:
                share = merger.lost_share(self._resolution.padded.get(path, leaf), dtype)
                if share > _MAX_LOST_SHARE:
                    lost[path] = f"{format_path(path)}: {min(share, 1):.0%} in {dtype}"
        if lost and self._dtype is not None:
            warn(
                "The `dtype` that you named rounds away much of the update of these adapters. "
                f"Leave it out, or export them with `adapter=True`:{listing([*lost.values()], 8)}"
            )
        elif lost:
            self._is_widened = True
            for name, form in self._forms.items():
                is_adapted = any(each.leaf.path in lost for each, _ in self._claims.get(name, ()))
                if is_adapted or (name in self._claims and form.dtype in ("bfloat16", "float16")):
                    self._forms[name] = Form(form.shape, "float32")

    def _require_no_stale_copy(self, like: Original, fetch: Fetch) -> None:
        """Raises if a skipped tensor is a copy of one that training has since changed."""
        for name in like.twins:
            stale = like.stale_copies(name, self._tensor(name, fetch))
            if stale:
                require_allowed(
                    [pairing.leaf.path for pairing, _ in self._claims[name]],
                    self._leave_out,
                    f"In {like.name}, the skipped {stale[0]} equals {name}, and its copy would be "
                    "untrained. If the two are tied, replace the Skip with a Tensor that has the "
                    "same path as the other.",
                )

    def _updated_configs(self, like: Original, folder: ExportFolder) -> dict[str, bytes]:
        """Returns the contents to write for the original's config files, by file name."""
        configs = {}
        for name, file in like.companions.files.items():
            if matches(file.name, SETTINGS):
                configs[name] = updated_config(file)
        original = like.companions.files.get(CONFIG)
        if original is None:
            return configs
        dtype, own = self._new_dtype(like.forms), folder.file_of_user(CONFIG)
        # Only a config that the user has edited can describe other shapes than the original's.
        if own is None or own.require() == original.require():
            self._require_same_shapes(like)
        if own is None:
            configs[CONFIG] = updated_config(original, dtype, is_dequantized=like.is_dequantized)
        elif self._is_widened and dtype_in_config(own) not in (None, dtype):
            raise MismatchError(
                f"The export is {dtype}, and {own} names another dtype. Set it to {dtype} there."
            )
        return configs

    def _require_same_shapes(self, like: Original) -> None:
        changed = []
        for name, form in self._forms.items():
            theirs = like.forms.get(name)
            if theirs is None:
                changed.append(f"{name} is new")
            elif theirs.shape != form.shape:
                changed.append(f"{name} is {list(form.shape)}, and was {list(theirs.shape)}")
        if changed:
            raise MismatchError(
                f"The {CONFIG} of {like.name} would not describe these tensors. Put one that does "
                f"in the export's folder first, such as one with another vocab_size:"
                + listing(changed, 8),
                changed,
            )

    def _form(self, name: str) -> Form:
        """Returns the shape and dtype with which a tensor is exported."""
        pairings = [pairing for pairing, _ in self._claims[name]]
        leaves = [pairing.leaf for pairing in pairings]
        dtype, *other_dtypes = {self._exported_dtype(leaf, name) for leaf in leaves}
        if other_dtypes or dtype not in DTYPES.values():
            forms = listing([f"{format_path(leaf.path)}: {leaf.form}" for leaf in leaves])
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
        """Adds the original's skipped tensors, and drops the tied ones that it omits."""
        require_fit(unaccounted(self._resolution, theirs), where)
        for tied in self._resolution.pairings.values():
            for pairing in absent_ties(tied, theirs):
                self._drop_tensors(pairing)
        for name, form in theirs.items():
            if name not in self._claims:
                self._forms[name] = form

    def _drop_tensors(self, pairing: Pairing) -> None:
        for name in pairing.tensors.values():
            if len(self._claims[name]) == 1:  # Else another leaf needs it.
                del self._forms[name]

    def _new_dtype(self, theirs: Mapping[str, Form]) -> str | None:
        """Returns the config's new dtype: the widest float, or None if no dtype has changed."""
        ours = {name: form.dtype for name, form in self._forms.items() if name in self._claims}
        is_same = all(name not in theirs or theirs[name].dtype == ours[name] for name in ours)
        if is_same and not self._is_widened:
            return None
        floating = filter(dtypes.is_floating, ours.values())
        return max(floating, key=lambda dtype: dtypes.BITS[dtype], default=None)

    def _tensor(self, name: str, fetch: Fetch) -> Array:
        """Assembles one tensor from its leaves, or reads a skipped one from the original."""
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
                raise StateError(
                    f"Cannot export {format_path(pairing.leaf.path)}: {error}."
                ) from None
            if piece.size:
                parts = dict(block.in_leaf(bits(piece)))
                block.in_tensor(bits(tensor))[...] = parts[name]
        first, *tied = versions.values()
        for other in tied:
            _require_same(name, first, other)
        return first.tensor


def _commit(folder: ExportFolder, shards: Mapping[str, list[str]], total_size: int) -> None:
    """Commits the folder, with an index if there are several shards."""
    if len(shards) == 1:
        folder.commit(last=SINGLE)
        return
    file_of = {}
    for file, names in shards.items():
        file_of.update(dict.fromkeys(names, file))
    weight_map = dict(sorted(file_of.items()))
    folder.write_json(INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    folder.commit(last=INDEX)


def _require_same(name: str, first: _Version, second: _Version) -> None:
    if not np.array_equal(bits(first.tensor), bits(second.tensor)):
        both = f"{format_path(first.first_leaf.path)} and {format_path(second.first_leaf.path)}"
        problem = f"{both} differ, but the mapping ties both to {name}"
        raise MismatchError(f"{problem}. Give each a tensor of its own.", [problem])


def _assign_to_files(forms: Mapping[str, Form], limit: float) -> dict[str, list[str]]:
    """Returns the names of the tensors in each file. One over the limit gets its own file."""
    shards: list[list[str]] = []
    used = math.inf  # So that the first tensor starts a shard.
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


def _as_published(fetch: Fetch, resolution: Resolution, cache_size: int) -> Fetch:
    """Wraps `fetch` so that it removes each leaf's padding and undoes its Convert."""
    if not resolution.padded and not resolution.converts:
        return fetch
    conversions = {path: Conversion(entry, path) for path, entry in resolution.converts.items()}

    def fetch_unpadded(leaf: Leaf, region: Region) -> Array:
        # Padding lies at the end of an axis, so `region` is the same in the padded leaf.
        return fetch(resolution.padded.get(leaf.path, leaf), region)

    def convert(leaf: Leaf) -> Array:
        return conversions[leaf.path].to_tensor(fetch_unpadded(leaf, regions.whole(leaf.shape)))

    fetch_converted = by_whole_leaves(convert, cache_size)

    def fetch_published(leaf: Leaf, region: Region) -> Array:
        if leaf.path in conversions:
            return fetch_converted(leaf, region)
        return fetch_unpadded(leaf, region)

    return fetch_published
