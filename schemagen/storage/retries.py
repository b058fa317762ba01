"""Retries storage operations, and tells transient errors from lasting ones and from damage.

An error never counts as "the file is absent", and counts as damage only if it is known to mean
that. It is retried for a bounded time where that can help, and then becomes a StorageError.
"""

import contextlib
import contextvars
import errno
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from schemagen.errors import SchemagenError, StorageError, UsageError, summarize

T = TypeVar("T")

_SETTING, _DEFAULT_SECONDS = "SCHEMAGEN_RETRY_SECONDS", 30.0
_DISK_SHARE = 0.1  # A disk gets this share of the retry time, as it seldom recovers any later.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0

_TRANSIENT_ERRNOS = {
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.EINTR,
    errno.EBUSY,
    errno.ETIMEDOUT,
}
TRANSIENT_STATUSES = {401, 408, 429, 500, 502, 503, 504}  # 401: an expired login is renewed.
_TRANSIENT_WORDS = ("ABORTED", "DEADLINE_EXCEEDED", "UNAUTHENTICATED", "UNAVAILABLE")
_GAVE_UP = re.compile(r"ABORTED: .*All \d+ retry attempts failed")  # TensorStore's own retries.
# What TensorStore says of bytes that it has read and found wrong, or of a file that is not there.
_WRONG_BYTES = re.compile(
    r"^DATA_LOSS: "
    r"|^NOT_FOUND: (Error reading |.* is missing)"
    r"|^OUT_OF_RANGE: .*(Requested byte range|http_response_code='416')"
    r"|: Error decoding (b-tree node|manifest): (?!.*Allocation)"
    r"|: (ZSTD_decompressStream\(\) failed: (?!Allocation)|Truncated \w+-compressed stream)"
    r"|: (Not enough data|End of data expected|Blosc error|Invalid blosc-compressed data)"
)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')  # A path. It is blanked, lest it match `_WRONG_BYTES`.

_patient = contextvars.ContextVar("patient", default=True)


def with_retries(
    what: str,
    request: Callable[[], T],
    *,
    remote: bool,
    is_transient: Callable[[Exception], bool] = lambda error: False,
) -> T:
    """Calls `request` and returns its result, retrying transient errors for a bounded time.

    `what` completes the message "Cannot ...". The time limit counts from the first failure, since
    one upload may take longer than the whole limit.
    """
    seconds = patience()
    if not remote:
        seconds *= _DISK_SHARE
    deadline = math.inf
    pause = _FIRST_PAUSE
    while True:
        try:
            return request()
        except SchemagenError:
            raise
        except Exception as error:
            now = time.monotonic()
            deadline = min(deadline, now + seconds)
            was_retried = _GAVE_UP.match(str(error)) is not None
            has_time = _patient.get() and now + pause < deadline and not was_retried
            if not has_time or not (_may_be_transient(error) or is_transient(error)):
                raise StorageError(f"Cannot {what}. {summarize(error)}") from error
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """Turns retries off in the block, and swallows a StorageError.

    It is for cleaning up, where a later save can finish the job.
    """
    token = _patient.set(False)
    try:
        with contextlib.suppress(StorageError):
            yield
    finally:
        _patient.reset(token)


def tensorstore_retries() -> dict[str, object]:
    """Returns TensorStore's settings for retrying one request as long as `with_retries` would.

    So one object that fails is sent again by itself, and not with all the others of its write.
    """
    seconds = patience() if _patient.get() else 0
    # The pauses double until they reach the longest, and then stay at that.
    doubling = min(seconds, 2 * _LONGEST_PAUSE)
    retries = math.ceil(math.log2(1 + doubling / _FIRST_PAUSE))
    retries += math.ceil((seconds - doubling) / _LONGEST_PAUSE)
    return {
        "max_retries": min(max(retries, 1), 2**31 - 1),
        "initial_delay": f"{_FIRST_PAUSE}s",
        "max_delay": f"{_LONGEST_PAUSE}s",
    }


def blames_the_bytes(error: Exception) -> bool:
    """Returns whether a TensorStore error means wrong or missing data, and not a failed read."""
    about_content = _errno(error) in (None, errno.ENOENT) and _status(error) in (None, 404, 416)
    is_wrong = _WRONG_BYTES.search(_QUOTED.sub('""', str(error))) is not None
    return isinstance(error, ValueError) and about_content and is_wrong


def _may_be_transient(error: Exception) -> bool:
    """Returns whether an error may be transient."""
    status = _status(error)
    if status is not None:
        return status in TRANSIENT_STATUSES
    number = _errno(error)
    if number is not None:
        return number in _TRANSIENT_ERRNOS
    # A lost connection is an OSError without a number.
    return isinstance(error, OSError) or str(error).startswith(_TRANSIENT_WORDS)


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) or _payload(error, "http_response_code")


def _errno(error: Exception) -> int | None:
    return getattr(error, "errno", None) or _payload(error, "os_error_code")


def _payload(error: Exception, name: str) -> int | None:
    """Returns a number from the text of an error, as TensorStore raises only plain ValueErrors."""
    match = re.search(rf"\[{name}='(\d+)'\]", str(error))
    return int(match[1]) if match else None


def patience() -> float:
    """Returns for how many seconds a request to a bucket is retried."""
    text = os.environ.get(_SETTING, "").strip()
    with contextlib.suppress(ValueError):
        seconds = float(text or _DEFAULT_SECONDS)
        if 0 <= seconds < math.inf:
            return seconds
    raise UsageError(f"{_SETTING} is a number of seconds, not {text!r}.")
