"""Finds the published weights that a user names: on a disk, in a bucket or on the Hub."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from schemagen.errors import CheckpointNotFoundError, UsageError, listing
from schemagen.plan.dtypes import Shape
from schemagen.storage.files import Directory, StoragePath, locate
from schemagen.weights.mapping.matching import Form
from schemagen.weights.published import headers, hub, names

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Scaling(NamedTuple):
    """The scales that a tensor's codes (its quantised FP8 values) are multiplied by, by block."""

    name: str
    tensor: headers.StoredTensor
    block: Shape  # A block's size along each axis of the codes. The last may be partial.


class Published(NamedTuple):
    """The tensors of a published model, as the headers of its files describe them."""

    folder: StoragePath
    tensors: Mapping[str, headers.StoredTensor]
    scaled: Mapping[str, Scaling] = {}  # By the name of the codes. `logical_tensors` fills it.

    @property
    def forms(self) -> dict[str, Form]:
        """The shape and dtype of each tensor as it is read. Scaled FP8 counts as float32."""
        forms = {name: tensor.form for name, tensor in self.tensors.items()}
        for name in self.scaled:
            forms[name] = Form(forms[name].shape, "float32")
        return forms


def is_published(source: Directory) -> bool:
    """Returns whether `source` names safetensors files, and not a checkpoint."""
    if hub.is_on_hub(source):
        return True
    place = locate(source)
    entries = place.list()  # None if it is a file, or does not exist.
    if entries is None:
        return names.is_weight_file(place.name)
    if any(name.isdigit() or name.endswith("_METADATA") for name in entries):
        return False  # A run or a checkpoint, whatever else lies in it.
    return any(names.is_weight_file(name) for name in entries)


def open_published(source: Directory) -> Published:
    """Opens published weights by reading every header, but no tensor."""
    place = hub.download(source) if hub.is_on_hub(source) else locate_weights(source)
    entries = place.list()  # None if it is a file, or does not exist.
    file = place if entries is None else _choose_file(place, entries, source)
    size = headers.file_size(file)
    if size is None:
        raise CheckpointNotFoundError(f"There are no weights at {source}: it does not exist.")
    if names.is_index(file.name):
        return Published(file.parent, headers.read_shards(file))
    return Published(file.parent, headers.read_header(file, size))


def private_files(source: Directory, files: Published) -> list[StoragePath]:
    """Returns the weight files whose permissions an output must not exceed.

    There are none for the Hub, since the permissions of its cache say nothing about a model.
    """
    if hub.is_on_hub(source):
        return []
    return sorted({tensor.file for tensor in files.tensors.values()})


def locate_weights(directory: Directory) -> StoragePath:
    """Returns the storage path of some weights, or raises if `directory` is not a path."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise UsageError(f"Expected the path of some weights, not {directory!r}.")
    return locate(directory)


def _choose_file(
    folder: StoragePath, entries: Mapping[str, bool], source: Directory
) -> StoragePath:
    """Returns the one file in a folder that holds or indexes its weights."""
    if names.unfinished_journals(entries):
        raise CheckpointNotFoundError(
            f"The export to {source} has not finished. If it was killed, export again."
        )
    files = sorted(name for name in entries if names.is_weight_file(name))
    usual = [name for name in files if name in (names.SINGLE, names.INDEX)]
    indexes = [name for name in files if names.is_index(name)]
    candidates = usual or indexes or files
    if len(candidates) > 1:
        raise UsageError(
            f"{source} holds several weight files and no one index. "
            f"Pass one:{listing(candidates, 8)}"
        )
    if candidates:
        return folder / candidates[0]
    for name in sorted(entries):
        if name.lower().endswith(_PICKLES):
            raise headers.pickle_error(folder / name)
    raise CheckpointNotFoundError(f"{source} holds no .safetensors file.")
