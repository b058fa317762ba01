"""The metrics that a manager is given. A new best among an evaluation's makes its step due."""

from collections.abc import Mapping, Sequence

from schemagen import hosts
from schemagen.checkpoint.step_info import add_missing_metrics, list_steps
from schemagen.errors import UsageError
from schemagen.history.retention import Best, Facts
from schemagen.run import savers
from schemagen.state.metrics import Metrics, capture, validate
from schemagen.storage.run import Run


class Evaluations:
    """Checks the metrics of each call of `save`, and ranks them against those of the run."""

    def __init__(self, run: Run, bests: Sequence[Best]) -> None:
        self._run = run
        self._bests = bests
        self._channel = hosts.main.fork()
        self._refusal: UsageError | None = None
        self._roll_call: hosts.RollCall | None = None
        if bests and hosts.main.service.hosts > 1:
            self._roll_call = hosts.RollCall(hosts.main.fork())
        self.passed: set[str] = set()  # The metrics of `keep_best` that the trainer has passed.
        self.forget()

    def forget(self) -> None:
        """Drops what it knows of the run's checkpoints, as after a rollback."""
        self._saved: dict[int, dict[str, float]] = {}
        self._has_listed = False

    def checked(self, metrics: Metrics | None) -> Metrics:
        """Returns valid metrics. On several hosts an error waits for a call that they all make."""
        try:
            metrics = validate(metrics)
        except UsageError as error:
            if hosts.main.service.hosts == 1:
                raise
            self._refusal = self._refusal or error
            return {}
        self.passed.update(best.metric for best in self._bests if best.metric in metrics)
        return metrics

    def raise_refusal(self) -> None:
        """Raises the error that has waited. The other hosts hear of it in their next round."""
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            hosts.main.fail(refusal)

    def require_same_steps(self) -> None:
        """Raises if only some hosts have passed a metric. All hosts call it together."""
        roll_call = self._roll_call
        if roll_call is not None and hosts.main.agree(lambda: roll_call.differs, any):
            raise UsageError(
                "The hosts have passed the metrics of `keep_best` at different steps, so a new "
                "best step may be missed. Pass each on every host; only host 0's value counts."
            )

    def is_new_best(self, step: int, metrics: Metrics, evaluated: Sequence[str]) -> bool:
        """Whether the step is among the best by an `evaluated` metric. Call it at every `save`."""
        if self._roll_call is not None and not self._roll_call.is_shared(sorted(evaluated)):
            return False
        if not evaluated:
            return False

        def rank() -> bool:
            if not self._has_listed:
                for info in list_steps(self._run):
                    self._saved[info.step] = info.metrics | self._saved.get(info.step, {})
                self._has_listed = True
            steps = self._saved | {step: capture(metrics)}
            facts = [Facts(number, values, None) for number, values in steps.items()]
            bests = [best for best in self._bests if best.metric in evaluated]
            return any(step in best.rank(facts)[: best.n] for best in bests)

        return self._channel.first(rank)

    def add(self, step: int, metrics: Metrics) -> bool:
        """Adds metrics to a checkpoint, on host 0. Returns whether it exists and lacked any."""
        if not metrics or hosts.main.service.host != 0:
            return False
        savers.join_all()
        added = add_missing_metrics(self._run, step, capture(metrics))
        self.record(step, added)
        return bool(added)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        """Remembers the metrics of a checkpoint in the run's directory."""
        ranked = {
            best.metric: metrics[best.metric] for best in self._bests if best.metric in metrics
        }
        if ranked:
            self._saved[step] = self._saved.get(step, {}) | ranked

    def close(self) -> None:
        if self._roll_call is not None:
            self._roll_call.close()
