"""The persistent tier: a run's directory, written by all hosts and committed by one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from etils import epath

from schemagen.core import layouts
from schemagen.core.documents import Json
from schemagen.core.layouts.base import AUX_KEY
from schemagen.core.paths import Path
from schemagen.runtime import hosts
from schemagen.runtime.restore.restore import Copy
from schemagen.runtime.save.saver import Pending, Share
from schemagen.runtime.state import extras
from schemagen.runtime.store import storage
from schemagen.runtime.store.directory import Run

Job = Callable[[hosts.Channel], None]  # The rest of a save, for any thread.


class Due(NamedTuple):
    persistent: bool
    local: bool = False


class Stock(NamedTuple):
    """What the tiers hold. A step's copies come in the order in which to try them."""

    copies: dict[int, list[Copy]]
    unfinished: dict[int, list[Copy]]


class PersistentTier:
    has_local = False
    shardings: Mapping[Path, Any] | None = None  # Where arrays must be before they are saved.

    def __init__(self, run: Run, layout: str, keep: int | None, compress: bool | None) -> None:
        self.run, self.keep = run, keep
        self._layout = layouts.named(layout)
        # Zstd saves about a tenth of the bytes and doubles the time, unless a network is the limit.
        self._compress = storage.is_remote(run.path) if compress is None else compress

    def stock(self) -> Stock:
        def names() -> list[dict[int, str]]:
            return [{n: path.name for n, path in side.items()} for side in self.run.list_steps()]

        sides = hosts.main.first(names)
        return Stock(*({n: [Copy(self.run.path / x)] for n, x in side.items()} for side in sides))

    def latest_step(self) -> int | None:
        """Needs no other host."""
        return max(self.run.list_steps().committed, default=None)

    def set_aside(self, copy: Copy) -> str:
        return hosts.main.first(lambda: self.run.set_aside(copy.path))

    def begin(self, save: Pending, due: Due, given: extras.Extras | None) -> Job:
        """Returns once the state may change."""
        what = f"save step {save.step} to {self.run.path}"
        final = self.run.path / str(save.step)

        def claim() -> str:
            with storage.writing(what):
                return self.run.claim(save.step)

        staging = self.run.path / hosts.main.first(claim)
        writer = storage.TreeWriter(self._compress)
        items: list[epath.Path] = []
        waits: list[Callable[[], None]] = []
        handlers: Json = {}

        def start() -> None:
            trees = self._items(save.snapshot.tree(), staging)
            for item in trees:
                item.mkdir(exist_ok=True)
                items.append(item)
            waits.append(writer.start(trees))

        def before_training_goes_on() -> None:
            with storage.writing(what):
                handlers.update(extras.write_grain_items(given, staging))
                if save.snapshot.needs_device:
                    start()

        def write() -> Share:
            with storage.writing(what):
                if not waits:
                    start()
                try:
                    return save.share()  # While the arrays are on their way.
                finally:
                    waits.pop()()

        def commit(shares: list[Share]) -> None:
            manifest = save.seal(shares)
            with storage.writing(what):
                for item in items:
                    writer.finish(item)
                    handlers[item.name] = writer.handler_name
                self.run.require_new(save.step)
                storage.commit(staging, final, handlers, manifest)
            self.run.tidy(save.step, self.keep)

        def job(channel: hosts.Channel) -> None:
            with self.run.discarding_on_error(staging, save.step):
                channel.agree(write, commit)

        with self.run.discarding_on_error(staging, save.step):
            hosts.main.each(before_training_goes_on)
        return job

    def _items(self, tree: Any, step: epath.Path) -> dict[epath.Path, Any]:
        main = step / self._layout.item
        if self._layout.aux_item and isinstance(tree, dict) and AUX_KEY in tree and len(tree) > 1:
            return {step / AUX_KEY: tree.pop(AUX_KEY), main: tree}
        return {main: tree}

    def close(self) -> None:
        pass
