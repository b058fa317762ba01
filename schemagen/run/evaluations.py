"""Checks the metrics that are passed to `save`, and says whether they make a step a new best."""

from collections.abc import Mapping, Sequence

from schemagen import hosts
from schemagen.checkpoint.record import RunHead
from schemagen.checkpoint.step_info import add_missing_metrics, list_steps
from schemagen.errors import UsageError
from schemagen.history.retention import Best, Policy, RetentionFacts
from schemagen.run import savers
from schemagen.state.metrics import Metrics, capture_metrics, nested_names, validate_metrics
from schemagen.storage.run import Run


class Evaluations:
    """The metrics passed to `save`, which it checks and ranks against those of the run."""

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
        self._metrics_by_step: dict[int, dict[str, float]] = {}
        self._has_listed = False

    def validate(self, metrics: Metrics | None) -> Metrics:
        """Validates and returns the metrics. Several hosts put an error off to `raise_refusal`."""
        try:
            metrics = validate_metrics(metrics)
        except UsageError as error:
            if hosts.main.service.hosts == 1:
                raise
            self._refusal = self._refusal or error
            return {}
        self.passed.update(best.metric for best in self._bests if best.metric in metrics)
        return metrics

    def raise_refusal(self) -> None:
        """Raises the error that `validate` put off. Other hosts get it at their next exchange."""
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
        """Returns whether `step` ranks among the best by one of the `evaluated` metrics.

        It must be called at every `save`, since the hosts count these calls.
        """
        if self._roll_call is not None and not self._roll_call.is_shared(sorted(evaluated)):
            return False
        if not evaluated:
            return False
        return self._channel.on_host_0(lambda: self._ranks_among_best(step, metrics, evaluated))

    def attach(self, step: int, metrics: Metrics) -> bool:
        """Adds metrics to a checkpoint, on host 0. Returns whether it exists and lacked any."""
        if not metrics or hosts.main.service.host != 0:
            return False
        savers.join_all()
        added = add_missing_metrics(
            self._run, step, capture_metrics(metrics), nested_names(metrics)
        )
        self.remember(step, added)
        return bool(added)

    def remember(self, step: int, metrics: Mapping[str, float]) -> None:
        """Remembers the metrics of a checkpoint in the run's directory."""
        names = [best.metric for best in self._bests]
        ranked = {name: metrics[name] for name in names if name in metrics}
        if ranked:
            self._metrics_by_step[step] = self._metrics_by_step.get(step, {}) | ranked

    def close(self) -> None:
        """Stops comparing with the other hosts at which steps metrics are passed."""
        if self._roll_call is not None:
            self._roll_call.close()

    def _ranks_among_best(self, step: int, metrics: Metrics, evaluated: Sequence[str]) -> bool:
        if not self._has_listed:
            for info in list_steps(self._run):
                remembered = self._metrics_by_step.get(info.step, {})
                self._metrics_by_step[info.step] = info.metrics | remembered
            self._has_listed = True
        candidates = self._metrics_by_step | {step: capture_metrics(metrics)}
        facts = [RetentionFacts(number, values, None) for number, values in candidates.items()]
        bests = [best for best in self._bests if best.metric in evaluated]
        return any(step in best.rank(facts)[: best.n] for best in bests)


def with_recorded_modes(policy: Policy, run: Run) -> Policy:
    """Completes each `keep_best` that lacks a mode with the one that the run has recorded."""
    if all(best.mode for best in policy.keep_best):
        return policy
    return hosts.main.on_host_0(lambda: policy.with_modes(RunHead(run).history().bests))
