"""`add_metrics`: an evaluator's results, for a step that is saved already."""

from schemagen.checkpoint import step_metrics
from schemagen.history.step_numbers import as_step
from schemagen.state.metrics import Metrics, capture
from schemagen.storage.files import Directory
from schemagen.storage.run import Run


def add_metrics(run: Directory, step: int, metrics: Metrics) -> None:
    """Adds metrics to a committed step, from any process. `keep_best` and `Best` then see them.

    Args:
        run: the folder that holds the steps. A trainer may be writing to it.
        step: the step's number.
        metrics: numbers or scalar arrays by name. Each takes the place of one of the same name.

    Raises:
        CheckpointNotFoundError: there is no such step.

    >>> job.save("runs/scored", make_state(), step=3)
    >>> add_metrics("runs/scored", 3, {"bleu": 31.5})
    """
    numbers = capture(metrics)
    step_metrics.add(Run(run).find(as_step(step)), numbers)
