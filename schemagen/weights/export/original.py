"""Reads the weights that `like=` names, and checks what an export would lose against them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from schemagen.arrays import encodings
from schemagen.arrays.regions import Array
from schemagen.errors import UsageError, listing, warn
from schemagen.plan import dtypes
from schemagen.storage.files import Directory
from schemagen.weights.export.companions import Companions
from schemagen.weights.export.folder import ExportFolder
from schemagen.weights.mapping.matching import Form
from schemagen.weights.mapping.resolution import Resolution
from schemagen.weights.published import (
    find_quantized,
    hub,
    logical_tensors,
    open_published,
    private_files,
)
from schemagen.weights.published.headers import DTYPES
from schemagen.weights.published.tensors import read_elements, read_logical
from schemagen.weights.transforms import bits

_OPENING = 64  # Comparing this many first elements tells nearly any two tensors apart.


class Original:
    """The published model that `like=` names: its tensors, and the files beside them."""

    def __init__(self, source: Directory, resolution: Resolution, also: Sequence[str]) -> None:
        self.name = str(source)
        self._files = logical_tensors(open_published(source), resolution)
        self._require_one_kind()
        self._mapped = resolution.by_tensor().keys() & self._files.tensors.keys()
        self.companions = Companions(source, self._files.folder, also)
        self.private_files = private_files(source, self._files)
        self._usual_dtype = self._find_usual_dtype()
        self.forms = self._files.forms
        for name in self._files.scaled:  # Once dequantised, it takes the other weights' dtype.
            self.forms[name] = Form(self.forms[name].shape, self._usual_dtype)
        self.twins = self._find_twins()

    @property
    def is_dequantized(self) -> bool:
        """Whether the original is quantised to FP8, and the export holds plain weights instead."""
        return bool(self._files.scaled)

    def read(self, name: str) -> Array:
        """Reads a whole tensor, in the dtype that `forms` gives it."""
        dtype = encodings.numpy_dtype(self.forms[name].dtype)
        return read_logical(self._files, name).astype(dtype, copy=False)

    def copy_companions(self, folder: ExportFolder, changed: Mapping[str, bytes]) -> None:
        """Copies the config, tokenizer and similar files, except those that the folder has.

        `changed` has new contents for some of them, by name.
        """
        for name, file in self.companions.files.items():
            if folder.file_of_user(name) is None:
                folder.copy(name, file, changed.get(name), is_public=hub.is_on_hub(self.name))

    def name_what_is_left(self) -> None:
        """Warns of the files beside the original weights that were not copied."""
        left = self.companions.left()
        if left:
            warn(
                f"No loader needs these files of {self.name}, so they were not copied. To copy "
                f"one, name it in `also=[...]`, or in `--also` to the command:{listing(left)}"
            )

    def warn_of_narrowed(self, exported: Mapping[str, Form]) -> None:
        """Warns if the export narrows tensors that the original keeps wider than its others.

        A model keeps a few tensors wide, such as a router's, because it needs their precision.
        """
        narrowed = []
        for name, form in exported.items():
            if name not in self._mapped or not dtypes.is_floating(self.forms[name].dtype):
                continue
            theirs = self.forms[name].dtype
            is_kept_wide = dtypes.BITS[theirs] > dtypes.BITS[self._usual_dtype]
            if is_kept_wide and dtypes.BITS[form.dtype] < dtypes.BITS[theirs]:
                narrowed.append(f"{name}: from {theirs} to {form.dtype}")
        if narrowed:
            warn(
                f"{self.name} keeps these tensors wider than its others, and the export narrows "
                f'them. `dtype="source"` gives each the type it has there:{listing(narrowed, 8)}'
            )

    def stale_copies(self, name: str, tensor: Array) -> list[str]:
        """Returns the skipped tensors that equal the original's tensor `name`.

        There are none if `tensor`, the value to export as `name`, is unchanged from the original.
        """
        before = read_logical(self._files, name)
        if before.ndim < 2 and np.all(before == before.flat[0]):
            return []  # Two biases of zeros are equal without being tied.
        with np.errstate(all="ignore"):
            if np.array_equal(bits(before.astype(tensor.dtype)), bits(tensor)):
                return []
        twins = self.twins[name]
        return [
            x for x in twins if np.array_equal(bits(read_logical(self._files, x)), bits(before))
        ]

    def _require_one_kind(self) -> None:
        """Raises if only some weights would be dequantised, which no config can describe."""
        still_quantized = sorted(find_quantized(self._files))
        if self._files.scaled and still_quantized:
            raise UsageError(
                f"An export like {self.name} would multiply out {min(self._files.scaled)} but "
                f"keep the scales of {still_quantized[0]}, and no config describes that. "
                "Pair all scales with leaves or none, or leave `like=` out."
            )

    def _find_usual_dtype(self) -> str:
        """Returns the narrowest floating dtype of the mapped tensors, other than FP8."""
        found = set()
        for name in self._mapped:
            dtype = self._files.tensors[name].form.dtype
            if dtypes.is_floating(dtype) and dtypes.BITS[dtype] > 8:
                found.add(dtype)
        return min(sorted(found), key=lambda dtype: dtypes.BITS[dtype], default="float32")

    def _find_twins(self) -> dict[str, list[str]]:
        """Returns the skipped tensors that may be copies of each mapped tensor.

        Such a twin has the same shape, dtype and first elements.
        """
        forms = self._files.forms
        skipped = []
        for name, form in forms.items():
            is_readable = form.dtype in DTYPES.values() and 0 not in form.shape
            if name not in self._mapped and is_readable:
                skipped.append(name)
        shared_forms = {forms[name] for name in skipped} & {forms[name] for name in self._mapped}

        by_opening = defaultdict(list)
        for name in skipped:
            if forms[name] in shared_forms:
                by_opening[forms[name], self._opening(name)].append(name)
        twins = {}
        for name in self._mapped:
            if forms[name] in shared_forms:
                twins[name] = by_opening[forms[name], self._opening(name)]
        return {name: found for name, found in twins.items() if found}

    def _opening(self, name: str) -> bytes:
        """Returns the bytes of a tensor's first elements."""
        size = int(np.prod(self.forms[name].shape))
        return read_elements(self._files, name, 0, min(size, _OPENING)).tobytes()
