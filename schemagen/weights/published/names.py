"""The names of the files in a folder of weights."""

from collections.abc import Mapping

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
EXPORT_PREFIX = ".schemagen-export-"  # Starts the names of staging folders and journals.


def is_weight_file(name: str) -> bool:
    """Returns whether a name is that of a safetensors file, or of an index of several."""
    return name.lower().endswith((".safetensors", ".safetensors.index.json"))


def is_index(name: str) -> bool:
    """Returns whether the name of a weight file is that of an index."""
    return name.lower().endswith(".json")


def unfinished_journals(entries: Mapping[str, bool]) -> list[str]:
    """Returns the journals of exports that began to move files into a folder and never ended."""
    # A journal lists the files that an export moves. These two move last, so either means it ended.
    if SINGLE in entries or INDEX in entries:
        return []
    return [name for name in entries if name.startswith(EXPORT_PREFIX) and name.endswith(".json")]
