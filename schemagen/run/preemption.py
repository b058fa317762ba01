"""Turns a signal on any host into a prompt save, at the same step on all of them.

`SignalWatch` catches the signal, and `Pacer` keeps the save prompt. JAX queues up to 32 steps, and
a save has to wait for them all. So every few steps the pacer leaves a marker in the queue, and
waits for the previous marker. The steps between the two keep the device busy meanwhile.
"""

import atexit
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import jax

from schemagen import hosts
from schemagen.arrays.placement import HOST_MEMORY
from schemagen.errors import Preempted, UsageError, did_you_mean

# JAX installs its handler in C++, where only Python's C API can see it and put it back.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Handler(NamedTuple):
    """A signal's earlier handler, as Python sees it and as the operating system does."""

    python: Any
    native: int | None  # The address of a C function. None for the default action, or if unknown.

    @property
    def is_the_programs_own(self) -> bool:
        return callable(self.python) and self.python is not signal.default_int_handler


_watches: "weakref.WeakSet[SignalWatch]" = weakref.WeakSet()
_displaced: dict[int, _Handler] = {}  # By signal.
_forking = threading.local()


def parse_signals(given: Iterable[str | int] | None) -> frozenset[int]:
    """Returns the numbers of the given signals, plus SIGTERM, which always means preemption."""
    if given is None:
        given = []
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [given]
    return frozenset({signal.SIGTERM, *map(_parse_signal, given)})


def _parse_signal(given: object) -> int:
    names = signal.Signals.__members__
    number, hint = given, ""
    if isinstance(given, str):
        name = "SIG" + given.strip().upper().removeprefix("SIG")
        number, hint = names.get(name), did_you_mean(name, names)
    if (
        not isinstance(number, int)
        or isinstance(number, bool)
        or number not in signal.valid_signals()
    ):
        raise UsageError(f"`signals` has {given!r}, which is no signal{hint or '.'}")
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise UsageError(f"`signals` has {given!r}, which no process can catch.")
    return number


class SignalWatch:
    """A listener for preemption signals, which is active while a manager is open.

    JAX's own service is not used: it needs `jax.distributed` and a call at every consecutive
    step, and it shares its one counter with any Orbax manager in the process.
    """

    def __init__(self, signals: frozenset[int]) -> None:
        self.signals = signals
        self.notice = hosts.Notice(hosts.main.fork())
        self.received: int | None = None  # The last signal that came to this host, if any.
        self._process = os.getpid()
        _watches.add(self)
        missing = [number for number in signals if not _is_installed(number)]
        self.relay: SignalRelay | None = None
        if missing and not _is_main_thread():
            self.relay = SignalRelay(missing, self.hear)
            return
        for number in missing:
            python = signal.getsignal(number) or signal.SIG_DFL
            _displaced[number] = _Handler(python, _get_handler(number))
            signal.signal(number, _on_signal)

    def hear(self, number: int) -> None:
        """Records a signal, and notifies the other hosts."""
        self.received = number
        self.notice.post()

    def close(self, answered: bool) -> None:
        """Stops listening, and passes a signal that no save has `answered` to the old handler."""
        if self._process != os.getpid():
            return
        for number in self.signals:
            if set(_listeners(number)) <= {self} and _is_main_thread():
                _give_back(number)
        if self.relay is not None:
            self.relay.close()
        _watches.discard(self)
        self.notice.close()
        if self.received is None or answered or _listeners(self.received):
            return
        earlier = _displaced.get(self.received) or _Handler(signal.getsignal(self.received), None)
        if not earlier.is_the_programs_own:  # Otherwise `_on_signal` has called it already.
            os.kill(self._process, self.received)


class SignalRelay:
    """A signal listener for threads other than the main one, which cannot install a handler.

    `faulthandler` may be registered from any thread. At the signal, it writes to our pipe.
    """

    def __init__(self, numbers: Sequence[int], hear: Callable[[int], None]) -> None:
        self._writers: dict[int, int] = {}
        for number in numbers:
            reader, self._writers[number] = os.pipe()
            has_handler = callable(signal.getsignal(number))
            faulthandler.register(number, self._writers[number], False, chain=has_handler)
            arguments = (reader, number, hear)
            threading.Thread(target=_listen, args=arguments, daemon=True).start()

    def unregister(self) -> None:
        for number in self._writers:
            faulthandler.unregister(number)

    def close(self) -> None:
        self.unregister()
        while self._writers:
            os.close(self._writers.popitem()[1])


def _listen(reader: int, number: int, hear: Callable[[int], None]) -> None:
    with open(reader, "rb", buffering=0) as pipe:
        if pipe.read(1):
            hear(number)
        pipe.read()  # Drain the pipe until it is closed, so that later signals never block on it.


def raise_preempted() -> NoReturn:
    """Raises `Preempted`, so that it ends the process even when raised outside the main thread."""
    if not _is_main_thread():
        earlier = threading.excepthook

        def end_process(uncaught: threading.ExceptHookArgs) -> None:
            if not isinstance(uncaught.exc_value, Preempted):
                earlier(uncaught)
                return
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(uncaught.exc_value.args[0])

        threading.excepthook = end_process
    raise Preempted


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _listeners(number: int) -> list[SignalWatch]:
    return [watch for watch in list(_watches) if number in watch.signals]


def _is_installed(number: int) -> bool:
    return signal.getsignal(number) is _on_signal


def _give_back(number: int) -> None:
    """Restores the handler that ours displaced."""
    if _is_installed(number):
        signal.signal(number, _displaced[number].python)
        _set_handler(number, _displaced[number].native)


def _on_signal(number: int, frame: FrameType | None) -> None:
    listeners = _listeners(number)
    for watch in listeners:
        watch.hear(number)
    if _displaced[number].is_the_programs_own:
        _displaced[number].python(number, frame)
    elif not listeners:  # A manager was dropped without `close`, so nobody would act.
        _give_back(number)
        signal.raise_signal(number)


@atexit.register
def _stop_listening() -> None:
    for watch in list(_watches):
        watch.close(answered=True)


def _before_fork() -> None:
    # Block our signals until the child has dropped our handler, which would swallow them.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _displaced)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Drops our handlers in a forked child, since a signal must end a data worker."""
    for watch in list(_watches):
        if watch.relay is not None:
            watch.relay.unregister()
    _watches.clear()
    for number, handler in _displaced.items():
        if _is_installed(number):
            signal.signal(number, handler.python)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


_SECONDS_BETWEEN_MARKERS = 0.25
_MAX_STEPS_BETWEEN_MARKERS = 32


@jax.jit
def _first_element(array: jax.Array) -> jax.Array:
    return array[(0,) * array.ndim + (None,)]


class Pacer:
    """A limit on the loop's lead over the device: two steps or about half a second, if longer."""

    def __init__(self) -> None:
        self._marker: jax.Array | None = None
        self._wants_marker = False
        self._was_idle = False  # Whether the device had done all its work at the last look.
        self._interval = 1  # In steps.
        self._steps_left = 1
        self._marked_at = time.monotonic()

    def wait(self) -> None:
        """Counts a step, and waits for the last marker if the next one is due.

        At 10 ms a step, markers come 1, 2, 4, 8, 16 and then 25 steps apart: a quarter of a second.
        """
        self._steps_left -= 1
        if self._steps_left > 0 and time.monotonic() - self._marked_at < _SECONDS_BETWEEN_MARKERS:
            return
        marker, self._marker = self._marker, None
        if marker is not None:
            marker.block_until_ready()
        now = time.monotonic()
        steps = self._interval - self._steps_left
        fitting = int(steps * _SECONDS_BETWEEN_MARKERS / max(now - self._marked_at, 1e-6))
        # The interval grows slowly, since the loop is also quick while the queue is still filling.
        is_measured = marker is not None or self._was_idle
        most = min(2 * self._interval, _MAX_STEPS_BETWEEN_MARKERS) if is_measured else 1
        self._interval = self._steps_left = max(1, min(fitting, most))
        self._marked_at = now
        self._wants_marker, self._was_idle = True, False

    def mark(self, leaves: Sequence[Any]) -> None:
        """Queues a marker behind the computation of these leaves, if one is due."""
        if not self._wants_marker:
            return
        self._wants_marker = False
        # A donated array cannot be waited for later, but a copy of one element can.
        for leaf in leaves:
            if isinstance(leaf, jax.Array) and _is_awaited(leaf):
                with jax.set_mesh(None):
                    self._marker = _first_element(leaf.addressable_data(0))
                return
        self._was_idle = True


def _is_awaited(array: Any) -> bool:
    """Returns whether an array is still being computed on a device of this host."""
    if isinstance(array, jax.core.Tracer) or not hasattr(array, "is_ready"):  # Random keys lack it.
        return False
    if array.is_deleted() or array.is_ready():
        return False
    has_data = array.size > 0 and bool(array.sharding.addressable_devices)
    return has_data and array.sharding.memory_kind not in HOST_MEMORY
