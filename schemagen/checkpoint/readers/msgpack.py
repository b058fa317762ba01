"""Flax's msgpack files, which hold a whole tree and have no checksums."""

from dataclasses import dataclass

from schemagen.checkpoint.manifest import Manifest
from schemagen.checkpoint.readers.memory import TreeReader
from schemagen.errors import DamageError, summarize
from schemagen.storage.files import Place


@dataclass(frozen=True)
class MsgpackCheckpoint:
    manifest: Manifest


def describe(file: Place) -> MsgpackCheckpoint:
    return MsgpackCheckpoint(read_tree(file).manifest)


def read_tree(file: Place) -> TreeReader:
    from flax import serialization

    data = file.require()
    try:
        return TreeReader(serialization.msgpack_restore(data))
    except (IndexError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise DamageError(f"{file} is damaged. {summarize(error)}") from error
