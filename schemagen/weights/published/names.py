"""The names of the files in a folder of weights."""

from collections.abc import Mapping

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
EXPORT_PREFIX = ".schemagen-export-"  # Of an export's draft, and of its journal.


def is_weight_file(name: str) -> bool:
    return name.lower().endswith((".safetensors", ".safetensors.index.json"))


def is_index(name: str) -> bool:
    return name.lower().endswith(".json")


def unfinished_journals(entries: Mapping[str, bool]) -> list[str]:
    """Those of exports that began to move their files into a folder, and did not end."""
    if SINGLE in entries or INDEX in entries:
        return []
    return [name for name in entries if name.startswith(EXPORT_PREFIX) and name.endswith(".json")]
