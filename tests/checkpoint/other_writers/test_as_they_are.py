"""Trainers are adopted with their own state, and their checkpoints then behave as ours do."""

import json
import os
import stat
import textwrap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, struct

import schemagen
from tests.support import plain_orbax
from tests.support.project import run
from tests.support.states import assert_same_arrays, tree_leaves

HERE = "tests.checkpoint.other_writers.test_as_they_are"
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))


@struct.dataclass
class PiState:
    """Shaped like openpi's TrainState."""

    step: jax.Array
    params: nnx.State
    model_def: nnx.GraphDef
    opt_state: Any
    ema_params: nnx.State | None = None


def pi_state(seed=0, ema=False):
    rngs = nnx.Rngs(seed)
    model_def, params = nnx.split(
        nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))
    )
    return PiState(jnp.int32(0), params, model_def, TX.init(params), params if ema else None)


def pi_with_ema(seed=0):
    return pi_state(seed, ema=True)


@jax.jit
def pi_step(state, step):
    x = jnp.sin(step + jnp.arange(8.0)).reshape(2, 4)
    grads = jax.grad(lambda p: (nnx.merge(state.model_def, p)(x) ** 2).mean())(state.params)
    updates, opt_state = TX.update(grads, state.opt_state)
    params = optax.apply_updates(state.params, updates)
    ema = state.ema_params and optax.incremental_update(params, state.ema_params, 0.1)
    return state.replace(step=state.step + 1, params=params, opt_state=opt_state, ema_params=ema)


def pi_items(state):
    if state.ema_params is None:
        return {"params": {"params": state.params}, "train_state": state.replace(params={})}
    return {"params": {"params": state.ema_params}, "train_state": state.replace(ema_params=None)}


def old_pi_life(folder, state, last):
    """Counts from 0, saves each step, and makes folders of mode 750."""
    options = ocp.CheckpointManagerOptions(
        file_options=ocp.options.FileOptions(path_permission_mode=0o750)
    )
    with ocp.CheckpointManager(folder, options=options) as manager:
        if manager.latest_step() is not None:
            targets = {name: ocp.args.PyTreeRestore(x) for name, x in pi_items(state).items()}
            found = manager.restore(manager.latest_step(), args=ocp.args.Composite(**targets))
            field = "params" if state.ema_params is None else "ema_params"
            state = found["train_state"].replace(**{field: found["params"]["params"]})
        for step in range(int(state.step), last):
            state = pi_step(state, step)
            items = {name: ocp.args.PyTreeSave(x) for name, x in pi_items(state).items()}
            manager.save(step, args=ocp.args.Composite(**items))
    return state


def our_pi_life(job, folder, make, last):
    with job.open_manager(folder, lambda: make(99)) as manager:
        state, steps = manager.restore_or_init().state, []
        for step in manager.until(last):
            state = pi_step(state, step)
            manager.save(state)
            steps.append(step)
    return steps


def adopt(project, factory, folder="run"):
    project.ok("init", f"{HERE}:{factory.__name__}", "--name", "job", "--from", folder)
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    return project.load()


@pytest.fixture
def mixed(project):
    """A run whose steps 0 to 2 are the old code's, and 3 and 4 ours."""
    old_pi_life(project.root / "run", pi_with_ema(), 3)
    our_pi_life(adopt(project, pi_with_ema), project.root / "run", pi_with_ema, 5)
    return project.root / "run"


def tree_metadata(item):
    rows = json.loads((item / "_METADATA").read_text())["tree_metadata"]
    return {path: row["value_metadata"]["value_type"] for path, row in rows.items()}


@pytest.mark.parametrize("make", [pi_state, pi_with_ema])
def test_a_trainer_like_openpi_goes_in_and_comes_back_out(project, make):
    folder = project.root / "run"
    old_pi_life(folder, make(), 5)
    job = adopt(project, make)
    weights = "params" if make is pi_state else "ema_params"
    schema = (project.root / "schemas/job.py").read_text()
    assert f'items={{"params/params": "{weights}", "train_state": ""}}' in schema
    assert "counts_from=0" in schema

    assert our_pi_life(job, folder, make, 7) == [5, 6]
    for item in ("params", "train_state"):
        assert tree_metadata(folder / "6" / item) == tree_metadata(folder / "4" / item)
    found = old_pi_life(folder, make(98), 9)
    expected = old_pi_life(project.root / "alone", make(), 9)
    assert_same_arrays(tree_leaves(found), tree_leaves(expected))


def test_a_trainer_that_counts_from_0_trains_as_much_fresh_as_adopted(project):
    old_pi_life(project.root / "run", pi_state(), 5)
    job = adopt(project, pi_state)
    assert our_pi_life(job, "run", pi_state, 9) == [5, 6, 7, 8]
    assert our_pi_life(job, "fresh", pi_state, 9) == list(range(9))
    assert our_pi_life(job, "fresh", pi_state, 9) == []
    for folder in ("run", "fresh"):
        restored = job.restore(folder, pi_state)
        assert (restored.number, restored.step, int(restored.state.step)) == (8, 9, 9)

    job.save("by_step", restored.state)
    assert [info.step for info in schemagen.steps("by_step")] == [8]
    with pytest.raises(schemagen.UsageError, match="has had none"):
        job.save("untrained", pi_state())
    with job.open_manager("given", pi_state) as manager:
        manager.restore_or_init()
        assert next(manager.until(9, start=3)) == 3
        manager.save(restored.state)


def test_a_run_that_counts_from_0_is_refused_until_the_schema_says_so(project):
    old_pi_life(project.root / "run", pi_state(), 5)
    adopt(project, pi_state)
    file = project.root / "schemas/job.py"
    file.write_text(file.read_text().replace("counts_from=0,", ""))
    project.ok("build")
    with pytest.raises(schemagen.UsageError, match=r"Options\(counts_from=0\)"):
        our_pi_life(project.load(), "run", pi_state, 9)


def like_keras(updates=0):
    optimizer = {"adam": {"iteration": jnp.int32(updates), "momentum": jnp.full(3, 0.5 * updates)}}
    return {
        "trainable_variables": {"w": jnp.full(3, 1.0 * updates)},
        "optimizer_variables": optimizer,
    }


def test_a_run_that_keras_has_numbered_by_epoch_goes_on_after_its_first(project):
    plain_orbax.save(project.root / "run", 0, state=like_keras(updates=8))
    with adopt(project, like_keras).open_manager("run", like_keras) as manager:
        state = manager.restore_or_init().state
        assert_same_arrays(tree_leaves(state), tree_leaves(like_keras(8)))
        epochs = [epoch for epoch in manager.until(3) if manager.save(state)]
    assert epochs == [1, 2]


def test_new_checkpoints_keep_the_runs_permissions(mixed):
    assert {stat.S_IMODE((mixed / step).stat().st_mode) for step in "01234"} == {0o750}


def test_load_and_diff_use_the_same_paths_for_both_writers(mixed, project):
    theirs, ours = (schemagen.load(mixed, step=step) for step in (2, 3))
    assert list(theirs) == list(ours)
    assert "ema_params/layers/0/kernel" in theirs
    rows = json.loads(run("diff", mixed / "2", mixed / "3", "--format", "json").out)["differences"]
    assert {row["path"]: row["change"] for row in rows} == dict.fromkeys(ours, "values")
    old_pi_life(project.root / "alone", pi_with_ema(), 5)
    assert run("diff", project.root / "alone", mixed).code == 0


def test_a_mixed_run_is_averaged(mixed, project):
    schemagen.average(mixed, "mean", last=4)
    kernels = [schemagen.load(mixed, step=n)["params/layers/0/kernel"] for n in (1, 2, 3, 4)]
    mean = project.load().restore("mean", pi_with_ema, only=["params"]).state.params
    np.testing.assert_allclose(mean["layers"][0]["kernel"][...], np.mean(kernels, 0), rtol=1e-6)


def test_a_run_with_no_checkpoint_of_ours_needs_a_schema_to_be_averaged(project):
    old_pi_life(project.root / "run", pi_state(), 2)
    assert "--schema" in run("average", "run", "mean", "--last", 2).err


def test_show_has_one_measure_of_size(mixed):
    run("rollback", mixed, 3)
    shown = json.loads(run("show", mixed, "--format", "json").out)

    def on_disk(name):
        return sum(file.stat().st_size for file in (mixed / name).rglob("*") if file.is_file())

    assert [row["nbytes"] for row in shown["steps"]] == [on_disk(name) for name in "0123"]
    assert shown["set_aside_nbytes"] == {"4.rolled-back": on_disk("4.rolled-back")}
    old = json.loads(run("show", mixed / "1", "--format", "json").out)
    assert old["collections"] == shown["collections"]


def test_a_named_checkpoint_without_a_commit_marker_is_shown_with_its_metrics(tmp_path):
    folder = tmp_path / "run/ckpt_5150000"
    plain_orbax.save_tree(folder / "train_state", {"w": np.ones(3)})
    (folder / "metrics").mkdir()
    (folder / "metrics/metrics").write_text('{"eval": {"loss": 0.25}}')
    for marker in [*folder.rglob("commit_success.txt"), *folder.rglob("_CHECKPOINT_METADATA")]:
        marker.unlink()
    for shown in (run("show", folder), run("show", folder.parent)):
        assert (shown.code, shown.err) == (0, "")
        assert "eval/loss=0.25" in shown.out


def test_nested_metrics_are_flattened_and_the_old_code_finds_them_nested(project, module):
    from tests.support.states import trained

    metrics = {"eval": {"loss": 0.5, "top": {"k": 2}}, "train/loss": 1.0}
    with module.open_manager("run", trained(), keep_best=schemagen.Best("eval/loss")) as manager:
        manager.save(trained(), metrics=metrics)
        with pytest.raises(schemagen.UsageError, match="Two metrics are named 'a/b'"):
            manager.save(trained(), metrics={"a": {"b": 1}, "a/b": 2})
    flat = {"eval/loss": 0.5, "eval/top/k": 2, "train/loss": 1.0}
    assert schemagen.steps("run")[0].metrics == flat
    assert json.loads((project.root / "run/3/metrics/metrics").read_text()) == metrics

    schemagen.add_metrics("run", 3, {"eval": {"bleu": 7}, "test/loss": 2})
    metrics = metrics | {"eval": metrics["eval"] | {"bleu": 7}, "test/loss": 2}
    assert json.loads((project.root / "run/3/metrics/metrics").read_text()) == metrics


def test_frozen_leaves_in_an_item_fail_lint(mixed, project):
    file = project.root / "schemas/job.py"
    text = file.read_text().replace("import ", "import Frozen, ")
    file.write_text(text + '    base: Frozen = Frozen("nnx.Param", under="ema_params/layers")\n')
    project.ok("build")
    project.ok("lock")
    (finding,) = [x for x in project.findings("lint") if x["severity"] == "error"]
    assert (finding["rule"], finding["line"]) == ("frozen-in-item", text.count("\n") + 1)


NET = """
import jax, jax.numpy as jnp, optax
from flax import nnx
from tests.support.states import Bag

def make(seed=0):
    def model(rngs):
        return Bag(**{{name: nnx.Linear(4, size, rngs=rngs) for name, size in {sizes}.items()}})
    net, ema = model(nnx.Rngs(seed)), model(nnx.Rngs(seed + 1))
    if {is_nnx}:
        optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
        return {{"model": net, "ema": ema, "optimizer": optimizer}}
    params, ema = ({{"params": nnx.to_pure_dict(nnx.state(x))}} for x in (net, ema))
    return {{"params": params, "ema": ema, "opt_state": optax.adam(0.1).init(params), "step": 0}}
"""


def without(tree, *names):
    return {name: subtree for name, subtree in tree.items() if name not in names}


ITEMS = {
    "one item": lambda tree: {"state": tree},
    "the EMA apart": lambda tree: {"state": without(tree, "ema"), "ema": tree["ema"]},
    "the EMA as params": lambda tree: {"params": tree["ema"], "train_state": without(tree, "ema")},
}


@pytest.mark.parametrize("kind", ["nnx.State", "pure dicts", "Linen"])
@pytest.mark.parametrize("items", ITEMS)
def test_the_printed_migration_restores_the_old_codes_checkpoint_with_an_ema(project, items, kind):
    def factory(sizes):
        namespace, source = {}, NET.format(sizes=sizes, is_nnx=kind != "Linen")
        project.write("net.py", source)
        exec(source, namespace)
        return namespace["make"]

    trees = state = jax.tree.map(lambda x: x + 1, factory({"a": 2, "b": 3})())
    if kind != "Linen":
        trees = {name: nnx.state(module) for name, module in state.items()}
    if kind == "pure dicts":
        trees = {name: nnx.to_pure_dict(tree) for name, tree in trees.items()}
    plain_orbax.save(project.root / "run", 1, **ITEMS[items](trees))
    assert_migrates(project, state, lambda: factory({"a": 2, "renamed": 3, "added": 5}))


def assert_migrates(project, state, change):
    """Adopts the run of `state`, pastes the migration for `change`, and restores the run."""
    project.ok("init", "net:make", "--name", "job", "--from", "run")
    project.ok("lock")
    project.commit()

    make = change()
    project.ok("lock")
    details = project.findings("breaking", "--against", "HEAD")[-1]["details"]
    migration = "\n".join(line for line in details.splitlines() if line.startswith("    "))
    file = project.root / "schemas/job.py"
    text = file.read_text().replace("import ", "import Add, Rename, ")
    file.write_text(text.replace("Options(\n", f"Options(\n{textwrap.indent(migration, '    ')}\n"))
    for command in (["build"], ["lock"], ["breaking", "--against", "HEAD"]):
        project.ok(*command)

    found = tree_leaves(project.load().restore("run", lambda: make(9)).state)
    found = {path.replace("renamed", "b"): x for path, x in found.items() if "added" not in path}
    assert_same_arrays(found, tree_leaves(state))


def test_a_renamed_weight_beside_the_optimizer_is_not_taken_for_a_moment(project):
    """The trainer's state is reshaped into its items, and the second holds weights and moments."""

    def factory(names):
        namespace = {}
        source = f"""
import jax.numpy as jnp, optax
def make(value=0.0):
    params = {{name: jnp.full(size, value, jnp.float32) for name, size in {names}.items()}}
    rest = {{"params": params, "opt_state": optax.adam(0.1).init(params), "step": jnp.int32(1)}}
    return {{"params": {{"params": params}}, "train_state": rest}}
"""
        project.write("net.py", source)
        exec(source, namespace)
        return namespace["make"]

    state = jax.tree.map(lambda x: x + 1, factory({"a": 2, "b": 3})())
    plain_orbax.save(project.root / "run", 2, **state)
    assert_migrates(project, state, lambda: factory({"a": 2, "renamed": 3, "added": 5}))


def weights():
    return {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}


def with_own_counter():
    inner = {"global_step": 0, "epoch": 0, "weights": weights(), "opt": TX.init(weights())}
    return {"train": inner}


def with_counter_beside_nnx():
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    return {"model": model, "optimizer": nnx.Optimizer(model, TX, wrt=nnx.Param), "step": 0}


def with_named_chain():
    """Shaped like Kauldron's, whose optimizer is a dict with an EMA of the weights in it."""
    tx = optax.named_chain(("adam", optax.scale_by_adam()), ("ema", optax.ema(0.9)))
    return {"step": jnp.int32(0), "params": weights(), "opt_state": tx.init(weights())}


def with_own_transformation():
    opt_state = {"adam": optax.scale_by_adam().init(weights()), "own": {"scale": jnp.ones(())}}
    return {"step": jnp.int32(0), "params": weights(), "opt_state": opt_state}


def with_ema():
    ema = optax.ema(0.9).init(weights())
    return {"step": jnp.int32(0), "params": weights(), "opt": TX.init(weights()), "ema": ema}


@pytest.mark.parametrize(
    ("factory", "step", "optimizer"),
    [
        (with_own_counter, "train/global_step", "train/opt/"),
        (with_counter_beside_nnx, "step", "optimizer/"),
        (with_named_chain, "step", "opt_state/"),
        (with_own_transformation, "step", "opt_state/"),
        (with_ema, "step", "opt/"),
    ],
)
def test_init_finds_the_trainers_own_counter_and_all_of_its_optimizer(
    project, factory, step, optimizer
):
    project.ok("init", f"{HERE}:{factory.__name__}", "--name", "job")
    project.ok("lock")
    lock = json.loads((project.root / "schemas/job.lock").read_text())
    roles = {leaf["path"]: lock["collections"][leaf["collection"]] for leaf in lock["leaves"]}
    assert [path for path in roles if roles[path] == "Step"] == [step]
    assert {path for path in roles if roles[path] == "OptState"} == {
        path for path in roles if path.startswith(optimizer)
    }
    assert sum(role == "Params" for role in roles.values()) == 2


def test_a_warm_start_loads_an_average_of_the_weights(project):
    project.ok("init", f"{HERE}:with_ema", "--name", "job")
    project.ok("build")
    job, trained = project.load(), jax.tree.map(lambda x: x + 2, with_ema())
    job.save("first", trained)
    with job.open_manager("second", with_ema) as manager:
        state = manager.restore_or_init(init_from="first").state
    assert_same_arrays(tree_leaves(state["ema"]), tree_leaves(trained["ema"]))
    assert_same_arrays(tree_leaves(state["opt"]), tree_leaves(with_ema()["opt"]))


def test_init_writes_nothing_that_would_not_build(project):
    plain_orbax.save(project.root / "run", 1, _odd=weights())
    result = project.run("init", f"{HERE}:weights", "--from", "run")
    assert result.code == 3
    assert "does not build. '_odd' cannot name an item" in result.err
    assert not os.path.exists("schemas")
