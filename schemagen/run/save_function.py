"""The `save` function: a manager's save for one step, without a schedule or a thread."""

from dataclasses import replace

from schemagen import hosts
from schemagen.arrays import gc_pause
from schemagen.checkpoint import record
from schemagen.checkpoint.save.drafts import Destination
from schemagen.checkpoint.save.saver import Saver, SaveRequest
from schemagen.checkpoint.save.write import Save
from schemagen.history import changes, lineage
from schemagen.history.changes import History
from schemagen.history.masking import Secrets
from schemagen.hosts import interrupts, memory
from schemagen.run import savers
from schemagen.run.commit_hooks import RunHooks, watched
from schemagen.state.config_values import read_config, require_same_on_all_hosts
from schemagen.storage.files import Directory
from schemagen.storage.run import Run


def save_step(
    saver: Saver,
    directory: Directory,
    request: SaveRequest,
    config: object,
    compress: bool,
    commit_file: bool,
) -> None:
    spec = saver.rules.spec
    run = hosts.main.each(lambda: Run(directory, commit_file, spec.step_name))
    plain = hosts.main.each(lambda: read_config(config, spec, strict=False))
    require_same_on_all_hosts(plain)

    def go_on() -> History:
        history = changes.with_secrets_masked(record.going_on(run), Secrets.of(spec))
        history = changes.under_config(history, plain, is_accepted=False)
        ids = lineage.with_next_step(
            history.lineage, request.step, record.new_id(), is_durable=True
        )
        return replace(history, lineage=ids)

    savers.join_all()  # A last save may come while a manager's is still in flight.
    history = hosts.main.only_on_first(go_on) or History()
    pending = saver.prepare(request, history, run)
    destination = Destination(run, pending.survey.layout, compress)
    hooks = watched(RunHooks(run, history.lineage), run, request.step)
    host_memory = memory.default_budget(hosts.main)
    with interrupts.deferred(), gc_pause.paused():
        save = Save(pending, destination, hooks, arena=None, host_memory=host_memory)
        save.finish(hosts.main)
    save.require_equal_copies()
    if pending.refusal is not None:
        raise pending.refusal
