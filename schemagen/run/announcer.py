"""Calls `on_commit`, and sees to it that all hosts hear if it raises."""

from schemagen import hosts
from schemagen.checkpoint.step_info import StepInfo
from schemagen.run.options import OnCommit
from schemagen.run.turns import Turns


class Announcer:
    """All hosts make it together."""

    def __init__(self, on_commit: OnCommit | None, turns: Turns) -> None:
        self._on_commit = on_commit
        self._turns = turns
        self._error: Exception | None = None
        is_called = hosts.main.first(lambda: on_commit is not None)
        self._must_share = is_called and hosts.main.service.hosts > 1

    def announce(self, step: StepInfo | None) -> None:
        """On several hosts an error has to wait: the others would hang in their next step."""
        if step is None or self._on_commit is None:
            return
        try:
            with self._turns.callback():
                self._on_commit(step)
        except Exception as error:
            if not self._must_share:
                raise
            self._error = self._error or error

    def raise_on_all_hosts(self) -> None:
        """All hosts call it together."""
        if not self._must_share:
            return
        error, self._error = self._error, None

        def fail() -> None:
            if error is not None:
                raise error

        try:
            hosts.main.first(fail)
        except Exception as shared:
            raise (error or shared) from None
