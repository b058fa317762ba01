"""The edits that an error prints keep every value that some edits could keep."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import schemagen
from tests.support import plain_orbax
from tests.support.project import generate
from tests.support.states import tree_leaves

FIELDS = """
params: Params = Params(under="model")
opt_state: OptState = OptState(under="opt")
aux: Aux = Aux(under=["buffer", "stats"])
"""


def advised(job, folder, target):
    try:
        job.restore(folder, target)
    except schemagen.MismatchError as error:
        lines = re.findall(r"^  ([A-Z]\w+\(.*\)),$", str(error), re.MULTILINE)
        return [eval(line, vars(schemagen)) for line in lines]
    return []  # Another writer's boxes need no edit.


def with_moments(model, seed):
    rng = np.random.default_rng(seed)
    state = {"model": model, "opt": optax.adam(0.1).init(model)}
    return jax.tree.map(lambda x: (100 * rng.random(x.shape) + 1).astype(x.dtype), state)


def changed(model, kind, pick):
    name = pick(sorted(model))
    rest = {key: part for key, part in model.items() if key != name}
    if kind == "rename":
        return rest | {f"new_{name}": model[name]}
    if kind == "regroup":
        return rest | {"group": {name: model[name]}}
    return rest | {name: jax.tree.map(lambda x: {"value": x}, model[name])}


def values_of(state):
    return sorted(np.asarray(x).tobytes() for x in jax.tree.leaves(state))


@pytest.mark.parametrize("seed", range(24))
def test_the_printed_edits_find_every_trained_value_again(tmp_path, seed):
    pick, job = random.Random(seed).choice, generate(FIELDS)
    sizes = {name: pick([2, 3]) for name in ("stem", "body", "head")}
    old = {
        name: {"kernel": np.ones((n, n), "f"), "bias": np.ones(n, "f")} for name, n in sizes.items()
    }
    new = changed(old, pick(["rename", "regroup", "box"]), pick)
    if seed % 3 == 0:
        new = changed(new, pick(["rename", "box"]), pick)
    old, new = pick([(old, new), (new, old)])
    stored = with_moments(old, 1)
    if seed % 2:
        job.save(tmp_path / "run", stored, step=1)
    else:
        plain_orbax.save_tree(tmp_path / "run", stored)
    edits = advised(job, tmp_path / "run", with_moments(new, 2))
    restored = job.restore(tmp_path / "run", with_moments(new, 2), edits=edits).state
    assert values_of(restored) == values_of(stored), edits
    for path, value in tree_leaves(restored).items():
        words = set(path.replace("new_", "").split("/")) - {"group", "value"}
        (source,) = (
            x
            for at, x in tree_leaves(stored).items()
            if words <= set(at.replace("new_", "").split("/"))
        )
        assert np.array_equal(value, source), edits


def test_items_of_other_names_are_renamed(tmp_path):
    model = {name: {"kernel": np.ones((2, 2), "f")} for name in ("stem", "head")}
    stored, job = with_moments(model, 1), generate(FIELDS)
    items = {"model_params": stored["model"], "optimizer_state": stored["opt"]}
    with ocp.CheckpointManager(tmp_path) as manager:
        saves = {name: ocp.args.PyTreeSave(tree) for name, tree in items.items()}
        manager.save(1, args=ocp.args.Composite(**saves))
    edits = advised(job, tmp_path, with_moments(model, 2))
    assert {type(edit) for edit in edits} == {schemagen.Rename}
    restored = job.restore(tmp_path, with_moments(model, 2), edits=edits).state
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, stored))


def test_a_buffer_that_has_grown_is_not_padded(tmp_path):
    job = generate(FIELDS)
    job.save(tmp_path, {"model": np.ones(2), "buffer": np.ones(4)}, step=1)
    assert advised(job, tmp_path, {"model": np.ones(3), "buffer": np.ones(8)}) == [
        schemagen.Resize("model")
    ]


def test_copies_that_differ_are_named_and_the_recipe_keeps_them(tmp_path):
    def state(devices):
        own = jnp.arange(devices, dtype=float)[:, None] * jnp.ones(3)
        return {"model": jnp.ones((devices, 2)), "buffer": own, "stats": jnp.ones(devices, int)}

    job = generate(FIELDS)
    job.save(tmp_path, state(2), step=5)
    with pytest.raises(schemagen.MismatchError, match=r"copies differ .*:\n  buffer$") as caught:
        job.restore(tmp_path, state(4))
    names = {
        "jax": jax,
        "jnp": jnp,
        "restore": job.restore,
        "directory": tmp_path,
        "target": state(4),
    }
    exec("\n".join(re.findall(r"^  ((?:def|restored|state) .*)", str(caught.value), re.M)), names)
    assert names["state"]["buffer"][:, 0].tolist() == [0, 1, 0, 1]
    with job.open_manager(tmp_path, state(4)) as manager:
        for _ in manager.until(6, start=names["restored"].number):
            assert manager.save(names["state"])


def test_another_writers_step_may_not_lack_batch_statistics(tmp_path):
    plain_orbax.save_tree(tmp_path / "old", {"model": {"w": np.ones(2)}})
    target = {"model": {"w": np.zeros(2)}, "stats": {"mean": np.zeros(3)}}
    assert advised(generate(FIELDS), tmp_path / "old", target) == [schemagen.Add("stats")]
