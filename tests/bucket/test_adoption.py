"""A run that Orbax wrote goes on in a bucket, in its own form."""

import shutil

import orbax.checkpoint as ocp

from schemagen.storage.files import locate
from tests.support import bucket, history
from tests.support.project import generate


def test_orbax_and_schemagen_take_turns(tmp_path):
    """Orbax itself works on a disk here, and the run is copied up and down."""
    run = locate(f"{bucket.URL}/run")
    old = ocp.CheckpointManagerOptions(step_prefix="checkpoint", step_format_fixed_length=3)
    with ocp.CheckpointManager(tmp_path, options=old) as manager:
        items = {"train": ocp.args.StandardSave(history.state(a=1)), "meta": ocp.args.JsonSave([1])}
        manager.save(1, args=ocp.args.Composite(**items))
    files = locate(tmp_path).walk()
    run.write({name: (tmp_path / name).read_bytes() for name in files})
    run.write({"checkpoint_001/commit_success.txt": b""})  # As Orbax commits in a bucket.

    job = generate("all: Params = Params()", 'items={"train": ""}, step_name="checkpoint_{:03d}"')
    with job.open_manager(run.url, history.state, keep=1) as manager:
        restored = manager.restore_or_init()
        history.assert_holds(restored.state, a=1)
        for step in manager.until(3):
            manager.save(history.state(a=step), extras={"meta": restored.extras["meta"] * step})
    assert sorted(run.list()) == ["_SCHEMAGEN_STATISTICS", "checkpoint_001", "checkpoint_003"]

    shutil.rmtree(tmp_path)
    locate(tmp_path).write({name: (run / name).require() for name in run.walk()})
    with ocp.CheckpointManager(tmp_path, options=old) as manager:
        items = {"train": ocp.args.StandardRestore(history.state()), "meta": ocp.args.JsonRestore()}
        found = manager.restore(manager.latest_step(), args=ocp.args.Composite(**items))
    history.assert_holds(found["train"], a=3)
    assert found["meta"] == [1, 1, 1]
