"""The `save` function: one step, without a manager."""

from schemagen.core.history import under_config
from schemagen.core.steps import as_step
from schemagen.runtime import hosts
from schemagen.runtime.arrays import gc_pause
from schemagen.runtime.hosts import interrupts, memory
from schemagen.runtime.save.drafts import Destination
from schemagen.runtime.save.saver import Offer, Saver
from schemagen.runtime.save.write import Save
from schemagen.runtime.state.configs import agree_on_config, may_change
from schemagen.runtime.state.extras import Extras
from schemagen.runtime.state.metrics import Metrics
from schemagen.runtime.state.survey import Rules
from schemagen.runtime.store.files import Directory
from schemagen.runtime.store.lineage import latest_history
from schemagen.runtime.store.run import Run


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
