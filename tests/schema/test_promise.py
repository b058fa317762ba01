"""`breaking` passes if and only if a real run resumes, and its migration mends both."""

import os
import random

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import schemagen
from tests.support import designs

# More seeds, as in `PROMISE_SEEDS=500`, make a longer search.
SEEDS = int(os.environ.get("PROMISE_SEEDS", len(designs.CHANGES)))
WRITERS = ("ours", "the old code", "the old code and then ours")


def declare(project, design, writer, migration=""):
    options = f'factory="net:make", config="net:config", may_change=["out"], {migration}'
    if writer != "ours":
        weights = "ema" if design.has_ema else "model"
        options += f'items={{"params/params": "{weights}", "train_state": ""}}'
    project.write("net.py", designs.source(design))
    project.schema(designs.fields(design), options)
    project.ok("build")
    project.ok("lock")
    return project.load()


def open_run(job, design):
    return job.open_manager("run", lambda: designs.build(design), config=design.config)


def save_as_the_old_code(project, design):
    state = {
        key: nnx.state(x) if isinstance(x, nnx.Pytree) else x
        for key, x in designs.train(design).items()
    }
    weights = "ema" if design.has_ema else "model"
    items = {
        "params": ocp.args.PyTreeSave({"params": state[weights]}),
        "train_state": ocp.args.PyTreeSave(state | {weights: None}),
    }
    extras = designs.trained_extras(design)
    values = {name: x for name, x in extras.items() if name not in designs.iterators(design)}
    with ocp.CheckpointManager(project.root / "run") as manager:
        manager.save(1, args=ocp.args.Composite(**items), custom_metadata=values)
    for name in designs.iterators(design):
        (project.root / "run/1" / name).mkdir()
        extras[name].save(project.root / "run/1" / name)


def resume(job, design):
    try:
        with open_run(job, design) as manager:
            return manager.restore_or_init(extras=designs.iterators(design))
    except schemagen.MismatchError as error:
        return error


def breaking(project):
    findings = project.findings("breaking", "--against", "HEAD")
    return [finding for finding in findings if finding["severity"] == "error"]


def assert_kept(old, new, restored):
    before = designs.by_meaning(old, designs.train(old))
    after = designs.by_meaning(new, restored.state)
    assert before.keys() & after.keys()
    for name in before.keys() & after.keys():
        np.testing.assert_array_equal(after[name][: len(before[name])], before[name], name)
    for name in after.keys() - before.keys():
        assert after[name].max() <= 0, f"{name} is new, yet has trained values"
    old_ids = {number for number, _ in old.extras.values()}
    for name, value in designs.trained_extras(new).items():
        if new.extras[name][0] in old_ids:
            found = restored.extras[name]
            assert getattr(found, "value", found) == getattr(value, "value", value), name


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_breaking_agrees_with_a_real_resume(project, seed, writer):
    rng = random.Random(f"{seed} {writer}")
    old = designs.random_design(rng)
    kinds = sorted(designs.CHANGES)
    names = {kinds[seed % len(kinds)], *rng.sample(kinds, rng.choice([0, 0, 1, 2]))}
    if writer == "the old code":
        # With no version in the checkpoint, a swap of equal shapes cannot be told from none.
        names.discard("reorder a pytree")
    if "rename an extra" in names:  # Two new iterators have nothing to tell them apart.
        names -= {"add an iterator", "make a value an iterator"}
    new = designs.changed(old, sorted(names), rng)

    job = declare(project, old, writer)
    project.commit()
    if writer != "ours":
        save_as_the_old_code(project, old)
    if writer != "the old code":
        with open_run(job, old) as manager:
            manager.restore_or_init(extras=designs.iterators(old))
            manager.save(designs.train(old), step=2, extras=designs.trained_extras(old))

    job = declare(project, new, writer)
    findings, restored = breaking(project), resume(job, new)
    is_refused = isinstance(restored, Exception)
    # The old code has recorded no config, class or declaration, so a resume may see less than CI.
    sees_all = writer != "the old code" or (
        names <= designs.OF_LEAVES_AND_EXTRAS.keys() and new.extras
    )
    assert is_refused == bool(findings) if sees_all else is_refused <= bool(findings), restored
    if findings:
        lines = findings[-1]["details"].splitlines()
        migration = " ".join(line for line in lines if line.startswith("    "))
        job = declare(project, new, writer, migration)
        assert breaking(project) == []
        restored = resume(job, new)
        assert not isinstance(restored, Exception), f"{migration}\n{restored}"
    assert_kept(old, new, restored)
