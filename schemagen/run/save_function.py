"""The `save` function: one step, without a manager."""

from schemagen import hosts
from schemagen.arrays import gc_pause
from schemagen.checkpoint.save.drafts import Destination
from schemagen.checkpoint.save.saver import Offer, Saver
from schemagen.checkpoint.save.write import Save
from schemagen.history.changes import under_config
from schemagen.history.step_numbers import as_step
from schemagen.hosts import interrupts, memory
from schemagen.run.lineage import latest_history
from schemagen.state.config_values import agree_on_config, may_change
from schemagen.state.extras import Extras
from schemagen.state.metrics import Metrics
from schemagen.state.survey import Rules
from schemagen.storage.files import Directory
from schemagen.storage.run import Run


def save_step(
    rules: Rules,
    directory: Directory,
    state: object,
    *,
    step: int | None = None,
    extras: Extras | None = None,
    metrics: Metrics | None = None,
    config: object = None,
    compress: bool | None = None,
    commit_file: bool = False,
) -> None:
    saver = Saver(rules)
    run = hosts.main.each(lambda: Run(directory, commit_file))
    number = hosts.main.each(lambda: saver.read_step(state) if step is None else as_step(step))
    plain = agree_on_config(config, rules.spec)
    before = hosts.main.each(lambda: latest_history(run, rules.spec))
    history = under_config(before, plain, may_change(rules.spec))
    pending = saver.prepare(Offer(state, number, extras, metrics), history)
    destination = Destination(run, pending.survey.layout, bool(compress))
    host_memory = memory.default_budget(hosts.main)
    with interrupts.deferred(), gc_pause.paused():
        save = Save(pending, destination, arena=None, host_memory=host_memory)
        save.finish(hosts.main)
    save.require_equal_copies()
