"""Stands in for a trainer where only the journal matters, and so imports no JAX.

Its arguments are a folder and then, for each life, words such as `3` or `ema:3=0.5`: a run below
the folder, a step, and the value of its metric and of its extra. A save of the value `lost` is cut
short before its commit, and one of `unrecorded` just after it.
"""

import os
import sys

from schemagen.checkpoint import journal
from schemagen.checkpoint.manifest import Manifest, Notes
from schemagen.plan.inventory import Inventory
from schemagen.state.tagged import StoredExtra
from schemagen.storage.files import locate

folder, *lives = sys.argv[1:]
journal.note_read(locate(folder) / "1")
journals = os.path.dirname(os.environ[journal.VARIABLE])
for word in lives[len(os.listdir(journals)) - 1].split():
    if word == "fail":
        sys.exit("out of memory")
    name, _, rest = word.rpartition(":")
    step, _, value = rest.partition("=")
    run = locate(os.path.join(folder, name))
    journal.note_attempt(run, int(step))
    if value == "unrecorded":
        os.makedirs(os.path.join(folder, name, step))
    if value in ("lost", "unrecorded"):
        continue
    loss = float(value or step)
    extras = {"best": StoredExtra("value", [value], per_host=False)}
    manifest = Manifest(Inventory((), "job"), extras, Notes({"loss": loss}))
    journal.note_commit(run, int(step), manifest)
