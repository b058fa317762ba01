"""The metrics that a manager is given. A new best among an evaluation's makes its step due."""

from collections.abc import Iterable, Mapping, Sequence

from schemagen import hosts
from schemagen.checkpoint.step_info import add_missing_metrics, list_steps
from schemagen.errors import UsageError
from schemagen.history.retention import Best, Facts
from schemagen.run import background
from schemagen.state.metrics import Metrics, capture, validate
from schemagen.storage.run import Run


class Evaluations:
    """All hosts pass metrics of the same names."""

    def __init__(self, run: Run, bests: Sequence[Best]) -> None:
        self._run = run
        self._bests = bests
        self._channel = hosts.main.fork()
        self._refusal: UsageError | None = None
        self.go_on_from(0, None)

    def checked(self, metrics: Metrics | None) -> Metrics:
        """Other hosts hear nothing at a step that is not due, so there the error has to wait."""
        try:
            return validate(metrics)
        except UsageError as error:
            if hosts.main.service.hosts == 1:
                raise
            self._refusal = self._refusal or error
            return {}

    def take_refusal(self) -> UsageError | None:
        refusal, self._refusal = self._refusal, None
        return refusal

    def go_on_from(self, step: int, names: Iterable[str] | None) -> None:
        """`names` are the metrics of the step that was resumed from, if there was one."""
        self._last_seen = {best.metric: step for best in self._bests}
        for name in () if names is None else self._last_seen.keys() - set(names):
            self._last_seen[name] = step - 1
        self._saved: dict[int, dict[str, float]] = {}
        self._has_listed = False

    def evaluated(self, step: int, metrics: Metrics) -> list[Best]:
        """Those whose metric comes now, and did not come at the step before."""
        present = [best for best in self._bests if best.metric in metrics]
        found = [best for best in present if self._last_seen[best.metric] < step - 1]
        for best in present:
            self._last_seen[best.metric] = max(step, self._last_seen[best.metric])
        return found

    def is_best(self, step: int, metrics: Metrics, bests: Sequence[Best]) -> bool:
        def rank() -> bool:
            if not self._has_listed:
                for info in list_steps(self._run):
                    self._saved[info.step] = info.metrics | self._saved.get(info.step, {})
                self._has_listed = True
            steps = self._saved | {step: capture(metrics)}
            facts = [Facts(number, values, None) for number, values in steps.items()]
            return any(step in best.rank(facts)[: best.n] for best in bests)

        return self._channel.first(rank)

    def add(self, step: int, metrics: Metrics) -> bool:
        """On host 0. Returns whether the run has that step, and it lacked any of them."""
        background.join_all()
        added = add_missing_metrics(self._run, step, capture(metrics))
        self.record(step, added)
        return bool(added)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Of a step in the run's own directory."""
        ranked = {name: metrics[name] for name in self._last_seen if name in metrics}
        if ranked:
            self._saved[step] = self._saved.get(step, {}) | ranked
