"""What a caller asks of an export."""

import math
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from schemagen.errors import UsageError
from schemagen.plan import dtypes
from schemagen.storage.files import Directory
from schemagen.weights.published.headers import DTYPES

SOURCE_DTYPE = "source"

_SIZE = re.compile(r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?P<prefix>[KMGT])(?P<binary>I?)B\s*")


class Settings(NamedTuple):
    dtype: object = None
    like: Directory | None = None
    max_shard_size: int | str = "5GB"
    adapter: bool = False
    also: Iterable[Directory] | None = ()
    leave_out: Iterable[str] | None = ()


def as_texts(given: Iterable[Directory] | None, name: str) -> list[str]:
    """Of an argument that lists paths. One path counts as a list of one."""
    if given is None:
        return []
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    for path in listed:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise UsageError(f"`{name}` is a list of paths, and {path!r} is none.")
    return [os.fspath(path) for path in listed]


def validate_dtype(settings: Settings) -> str | None:
    if settings.dtype is None:
        return None
    name = str(getattr(settings.dtype, "__name__", settings.dtype))
    known = [*filter(dtypes.is_floating, DTYPES.values()), SOURCE_DTYPE]
    if name not in known:
        raise UsageError(f"`dtype` is one of {', '.join(known)}, not {name!r}.")
    if name == SOURCE_DTYPE and settings.like is None:
        raise UsageError('`dtype="source"` takes the types of `like=`, so pass that too.')
    return name


def validate_size(size: int | str) -> float:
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
