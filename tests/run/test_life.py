"""A run's life: what is kept, how it starts, and going back."""

import contextlib
import logging
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh

import schemagen
from schemagen import Add, Base, Best, Drop, Rename, Resize
from tests.release import state as released
from tests.support.damage import flip_largest_chunk, names, numbered, save_steps
from tests.support.project import FIELDS, REPOSITORY, generate, rebuild, run
from tests.support.states import (
    Bag,
    assert_same,
    assert_same_arrays,
    files,
    leaves,
    nudge,
    other_seed,
    train,
    trained,
    with_optimizer,
    with_streams_of,
)


def test_the_best_and_the_milestones_survive_restarts(module, tmp_path):
    options = {"keep": 2, "keep_every": 4, "keep_best": Best("loss", n=2)}
    for step, loss in enumerate([5, jnp.float32(1), np.nan, 4, 2, None, 3, 3.5, 9, 9], 1):
        with module.open_manager(tmp_path, numbered(0), **options) as manager:
            manager.save(
                numbered(step), step=step, metrics=None if loss is None else {"loss": loss}
            )
    assert [info.step for info in schemagen.steps(tmp_path)] == [2, 4, 5, 8, 9, 10]
    assert_same(module.restore(tmp_path, numbered(0), step=Best("loss")).state, numbered(2))
    with module.open_manager(tmp_path, numbered(0)) as manager:
        assert manager.restore(step=Best("loss", mode="max")).step == 9


def test_a_step_is_due_by_the_clock(module, tmp_path):
    with module.open_manager(tmp_path, numbered(0), every_seconds=3600) as manager:
        assert not manager.save(numbered(1), step=1)
        assert manager.save(numbered(1), step=1, force=True)
    with module.open_manager(tmp_path, numbered(0), every_seconds=0.05) as manager:
        time.sleep(0.06)
        assert manager.save(numbered(2), step=2)


@pytest.mark.parametrize(("leaf", "bits"), [("big", None), ("half", 0x7FC0), ("half", 0xFF81)])
def test_a_run_that_diverges_keeps_its_way_back(module, tmp_path, leaf, bits):
    def spoiled(step, value):
        variable = getattr((state := numbered(step))["model"], leaf)
        variable[...] = variable[...].at[5].set(value)
        return state

    nan = np.nan if bits is None else np.array(bits, np.uint16).view(jnp.bfloat16)
    for step in range(1, 7):
        with module.open_manager(tmp_path, numbered(0), keep=2) as manager:
            if step < 3:
                manager.save(spoiled(step, -np.inf), step=step)
                continue
            with pytest.warns(
                schemagen.SchemagenWarning, match=f"(?s)NaN in 1 leaf.*model/{leaf}"
            ) as caught:
                manager.save(spoiled(step, nan), step=step)
                manager.wait()
            assert len(caught) == 1
    assert names(tmp_path) == ["2", "5", "6"] and "last without NaN" in run("show", tmp_path).out


def test_a_step_from_the_release_has_no_metrics(tmp_path):
    stored = REPOSITORY / "tests/release/stored/0.1.0"
    directory = shutil.copytree(stored / "checkpoints/native", tmp_path / "run")
    job = rebuild(stored / "schemas", "native")
    assert [(x.step, x.metrics) for x in schemagen.steps(directory)] == [(3, {})]
    with job.open_manager(directory, released.make, keep_best=Best("loss")) as manager:
        manager.save(released.make(4), metrics={"loss": 1}, extras=released.EXTRAS)
    assert names(directory) == ["4"]


def test_a_warm_start_is_used_only_while_there_is_no_checkpoint(module, tmp_path):
    module.save(tmp_path / "old", trained(), extras={"epoch": 9})
    expected = other_seed() | {"model": with_streams_of(other_seed(), trained())["model"]}
    for stop in (0, 0, 2, 4):
        with module.open_manager(tmp_path / "new", other_seed) as manager:
            restored = manager.restore_or_init(
                init_from=Base(tmp_path / "old"), extras={"epoch": 0}
            )
            assert (restored.step, restored.extras) == (2 if stop == 4 else 0, {"epoch": 0})
            assert_same(restored.state, expected)
            for step in range(restored.step, stop):
                manager.save(train(restored.state, step, step + 1))
                train(expected, step, step + 1)
        if stop == 2:
            shutil.rmtree(tmp_path / "old")


def test_a_warm_start_is_also_the_base_of_frozen_leaves(module, tmp_path):
    def make(weight=5.0):
        return {"model": Bag(w=nnx.Param(jnp.full(2, weight)), a=nnx.LoRAParam(jnp.ones(1)))}

    lora = generate('a: Params = Params("nnx.LoRAParam")\nbase: Frozen = Frozen("nnx.Param")')
    module.save(tmp_path / "old", make(3.0), step=0)
    for step in (1, 2):
        with lora.open_manager(tmp_path / "new", make) as manager:
            assert_same(
                state := manager.restore_or_init(init_from=tmp_path / "old").state, make(3.0)
            )
            manager.save(state, step=step)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_edits_apply_once(module, tmp_path, has_checkpoint):
    edits, expected = [Drop("optimizer/opt_state"), Add("optimizer/opt_state")], other_seed()
    if has_checkpoint:
        module.save(tmp_path, expected := trained())
        expected["optimizer"].opt_state = other_seed()["optimizer"].opt_state
    else:
        edits.append(Rename("model/from_an_earlier_script", "model/stem"))
    for steps in (0, 1, 1, 1):  # The first life is preempted before it saves.
        with module.open_manager(tmp_path, other_seed, keep=1) as manager:
            restored = manager.restore_or_init(edits=edits)
            assert_same(restored.state, expected)
            if steps:
                manager.save(train(restored.state, restored.step, restored.step + 1))
                train(expected, restored.step, restored.step + 1)


def with_copies(seed=9):
    model = nnx.Linear(2, 3, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(seed))
    master = jax.tree.map(lambda x: x.astype(jnp.float32), nnx.state(model))
    return with_optimizer(model, optax.contrib.schedule_free_adamw(0.1)) | {
        "ema": nnx.clone(model),
        "master": master,
    }


@pytest.mark.parametrize("target", ["function", "jitted", "live"])
def test_derived_leaves_follow_the_loaded_weights(tmp_path, target):
    job = generate(FIELDS + 'copies: Aux = Aux(under=["ema", "master"])')
    job.save(tmp_path / "old", old := nudge(with_copies(1)))
    targets = {
        "function": with_copies,
        "jitted": nnx.jit(lambda: with_copies()),
        "live": with_copies(),
    }
    with job.open_manager(tmp_path / "new", targets[target]) as manager:
        found = leaves(
            manager.restore_or_init(init_from=Base(tmp_path / "old", only=["params"])).state
        )
    for name, weight in leaves(old["model"]).items():
        copies = [
            x
            for path, x in found.items()
            if path in (f"ema/{name}", f"master/{name}") or path.endswith(f"/z/{name}")
        ]
        assert len(copies) == 3 and weight.any() and all(np.array_equal(x, weight) for x in copies)
        assert found[f"master/{name}"].dtype == jnp.float32
    assert not any(x.any() for path, x in found.items() if "/nu/" in path)
    buffers = [x.unsafe_buffer_pointer() for path, x in found.items() if path.endswith("kernel")]
    assert len(set(buffers)) == len(buffers)


def test_weights_that_are_a_cast_of_their_master_and_never_follow_a_copy(tmp_path):
    def make(seed=9):
        master = jax.random.normal(jax.random.key(seed), (3,))
        return {"params": {"w": master.astype(jnp.bfloat16)}, "master": master}

    job = generate(
        'params: Params = Params(under="params")\nmaster: Params = Params(under="master")'
    )
    job.save(tmp_path, make(1), step=1)
    assert np.array_equal(
        job.restore(tmp_path, make, only=["params"]).state["master"], make(1)["params"]["w"]
    )

    (job := generate(FIELDS + 'ema: Params = Params(under=["ema", "master"])')).save(
        tmp_path, nudge(with_copies(1))
    )
    reset = job.restore(
        tmp_path, with_copies, edits=[Drop("model/kernel"), Add("model/kernel")]
    ).state
    assert np.array_equal(reset["model"].kernel[...], with_copies()["model"].kernel[...])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("shape", [(16, 3), (4, 3), (4, 5)])
def test_resize_keeps_the_overlap_and_the_moments_follow(module, tmp_path, shape, sharded):
    def make(seed=9, shape=shape, spec=("x", None) if sharded else None):
        return with_optimizer(
            Bag(table=nnx.Param(nnx.Rngs(seed).normal(shape), out_sharding=spec)), optax.adam(0.1)
        )

    module.save(tmp_path, old := nudge(make(1, (6, 3), None)))
    mesh = Mesh(jax.devices(), ("x",)) if sharded else None
    warning = contextlib.nullcontext()
    if shape[0] < 6:
        warning = pytest.warns(schemagen.SchemagenWarning, match="discarded trained values of 3")
    with warning:
        restored = module.restore(tmp_path, make, mesh=mesh, edits=[Resize("model/table")])
    expected = {path: np.array(x) for path, x in leaves(make(spec=None)).items()}
    for path, stored in leaves(old).items():
        overlap = tuple(
            slice(min(sizes)) for sizes in zip(stored.shape, expected[path].shape, strict=True)
        )
        expected[path][overlap] = stored[overlap]
    assert_same_arrays(leaves(restored.state), expected)
    assert len(restored.report.migrated) == 3


def test_rollback_deletes_nothing_and_saving_goes_on(module, tmp_path):
    save_steps(module, tmp_path, 1, 2, 3, 4, 5)
    with module.open_manager(tmp_path, numbered(0), keep=2) as manager:
        manager.restore(step=3)
        with pytest.raises(schemagen.StepError, match="exists already"):
            manager.save(numbered(4), step=4)
        for seed in (40, 41):
            assert_same(manager.rollback(3).state, numbered(3))
            assert manager.save(numbered(seed), step=4)
    assert names(tmp_path) == ["3", "4", "4.rolled-back", "4.rolled-back1", "5.rolled-back"]
    for name, seed in (("4", 41), ("4.rolled-back", 4), ("4.rolled-back1", 40)):
        assert_same(module.restore(tmp_path / name, numbered(0)).state, numbered(seed))


BAD = {
    "a string": (lambda m, d: m.save(numbered(3), step=3, metrics={"loss": "1"}), "'loss' is a str"),
    "a vector": (lambda m, d: m.save(numbered(3), step=3, metrics={"loss": jnp.ones(2)}), r"shape \(2,\)"),
    "no such metric": (lambda m, d: m.restore(step=Best("los")), "did you mean 'loss'"),
    "a mode": (lambda m, d: Best("loss", mode="low"), '"min" or "max"'),
    "a missing step": (lambda m, d: m.rollback(0), "no step 0"),
    "a damaged step": (lambda m, d: m.rollback(1), "checksum"),
    "across ranks": (lambda m, d: generate().restore(d, {"model": Bag(big=nnx.Param(jnp.ones((2, 2))))}, edits=[Resize("model/big")]), "Resize keeps the number of axes"),
    "a name for a Best": (lambda m, d: generate().open_manager(d, numbered(0), keep_best="loss"), "takes a Best"),
    "no time": (lambda m, d: generate().open_manager(d, numbered(0), every_seconds=0), "above 0"),
}  # fmt: skip


@pytest.mark.parametrize("case", BAD)
def test_bad_input_changes_nothing(module, tmp_path, case):
    for step in (1, 2):
        module.save(tmp_path, numbered(step), step=step, metrics={"loss": step})
    flip_largest_chunk(tmp_path / "1")
    before, (call, message) = files(tmp_path), BAD[case]
    with (
        module.open_manager(tmp_path, numbered(0)) as manager,
        pytest.raises(schemagen.SchemagenError, match=message),
    ):
        call(manager, tmp_path)
    assert [run("rollback", tmp_path, step).code for step in (0, 1)] == [3, 1]
    assert files(tmp_path) == before


def test_one_line_is_logged_for_each_event(module, tmp_path, caplog):
    caplog.set_level(logging.INFO, "schemagen")
    with module.open_manager(tmp_path, numbered(0), keep=1) as manager:
        manager.restore_or_init()
        for step in (1, 2):
            manager.save(numbered(step), step=step)
        manager.restore()
    records = [record.args for record in caplog.records if record.name == "schemagen"]
    assert [x[:2] for x in records] == [
        ("Started", 0),
        ("Saved", 1),
        ("Saved", 2),
        ("Deleted", 1),
        ("Restored", 2),
    ]
    assert {x[3] for x in records} == {schemagen.steps(tmp_path)[0].nbytes}


@pytest.mark.slow
def test_the_trainer_and_its_evaluator_run_together(tmp_path):
    commands = (
        [sys.executable, "-m", "examples.evaluate", tmp_path, "600"],
        [sys.executable, "-m", "examples.train", tmp_path, "--steps=50"],
    )
    with subprocess.Popen(
        commands[0], cwd=REPOSITORY, stdout=subprocess.PIPE, text=True
    ) as evaluator:
        try:
            subprocess.run(commands[1], cwd=REPOSITORY, check=True, capture_output=True)
            seen = []
            while seen[-1:] != [50]:
                seen.append(int(evaluator.stdout.readline().split()[1].rstrip(":")))
        finally:
            evaluator.kill()
    kept = schemagen.steps(tmp_path)
    best = min(kept, key=lambda info: info.metrics["loss"]).step
    assert {info.step for info in kept} == {20, 40, 45, 50, best} <= set(seen) and seen == sorted(
        set(seen)
    )


def test_evaluating_an_old_step_does_not_apply_edits_again(module, tmp_path):
    module.save(tmp_path, trained(1))
    edits = [Drop("optimizer/opt_state"), Add("optimizer/opt_state")]
    with module.open_manager(tmp_path, other_seed) as manager:
        state = train(manager.restore_or_init(edits=edits).state, 1, 2)
        manager.restore(step=1, only=["params"])
        manager.save(state)
    with module.open_manager(tmp_path, other_seed) as manager:
        assert_same(manager.restore_or_init(edits=edits).state, state)


def test_metrics_that_would_lose_the_best_step_are_named(module, tmp_path):
    with (
        pytest.warns(schemagen.SchemagenWarning) as caught,
        module.open_manager(tmp_path, other_seed, keep_best=Best("val_loss")) as manager,
    ):
        for step in (1, 2, 3):
            manager.save(trained(), step=step, metrics={"val/loss": step})
        manager.save(trained(), step=3, metrics={"accuracy": 1}, force=True)
    text = " ".join(str(warning.message) for warning in caught)
    assert "did you mean 'val/loss'" in text
    assert schemagen.steps(tmp_path)[-1].metrics == {"val/loss": 3, "accuracy": 1}
    assert names(tmp_path) == ["1", "2", "3"]


def test_a_reused_buffer_changes_no_earlier_step(module, tmp_path):
    with module.open_manager(tmp_path, other_seed) as manager:
        for step in (1, 2, 3):
            manager.save(trained(step))
    for step in (1, 2, 3):
        assert_same(module.restore(tmp_path, other_seed, step=step).state, trained(step))


@pytest.mark.slow
def test_an_import_leaves_logging_to_the_program():
    script = "import logging; from generated import pretrain; assert not logging.root.handlers"
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, check=True)
