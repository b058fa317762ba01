"""Plain Orbax code and schemagen take turns on one run, which ends as if Orbax alone had run it."""

import contextlib
import json
import random
import shutil
import sys

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from orbax.checkpoint import v1
from safetensors.numpy import load_file

import schemagen
from schemagen import Base, Best
from tests.support import history
from tests.support.damage import names
from tests.support.project import generate, run
from tests.support.states import assert_same_arrays, tree_leaves

TX = optax.inject_hyperparams(optax.adam)(0.1)


def plain(seed=0):
    params = {"w": jax.random.normal(jax.random.key(seed), (3, 2)), "b": jnp.zeros(2)}
    return {"params": params, "opt": TX.init(params), "key": jax.random.key(seed)}


def linen(seed=0, init=nn.initializers.normal(1)):  # noqa: B008
    params = nn.Dense(2, kernel_init=init).init(jax.random.key(seed), jnp.ones(3))
    return TrainState.create(apply_fn=None, params=params, tx=TX).replace(step=jnp.int32(0))


def boxed(seed=0):
    return linen(seed, nn.with_partitioning(nn.initializers.normal(1), (None, None)))


def modules(seed=0, wrt=nnx.Param):
    rngs = nnx.Rngs(seed)
    first = nnx.LoRALinear(3, 2, lora_rank=1, rngs=rngs)
    if wrt is nnx.LoRAParam:  # The base is the same whatever the seed, as a loaded one is.
        first.kernel[...] = jnp.ones((3, 2))
    model = nnx.Sequential(first, nnx.Dropout(0.5, rngs=rngs))
    return {"model": model, "optimizer": nnx.Optimizer(model, TX, wrt=wrt)}


def adapters(seed=0):
    return modules(seed, nnx.LoRAParam)


def of_modules(state, *filters):
    model = nnx.state(state["model"], *filters)
    return {"model_params": model, "optimizer_state": nnx.state(state["optimizer"])}


def into_modules(state, items):
    nnx.update(state["model"], items["model_params"])
    nnx.update(state["optimizer"], items["optimizer_state"])
    return state


def whole(state):
    return {"train": state}


def pure(state):
    return {name: nnx.to_pure_dict(item) for name, item in of_modules(state).items()}


# The state's factory, the items that the old code saves, and how it takes them back.
FORMS = {
    "plain": (plain, whole, lambda state, items: items["train"]),
    "several": (plain, lambda s: {"p": s["params"], "o": s["opt"]}, lambda s, x: s | {"params": x["p"], "opt": x["o"]}),
    "linen": (linen, whole, lambda state, items: items["train"]),
    "boxed": (boxed, whole, lambda state, items: items["train"]),
    "nnx": (modules, of_modules, into_modules),
    "pure": (modules, pure, into_modules),
    "params": (modules, lambda state: of_modules(state, nnx.Param), into_modules),
    "adapters": (adapters, lambda state: of_modules(state, nnx.LoRAParam), into_modules),
}  # fmt: skip


def trained(form, state, batch):
    """Changes all that the old code saves, by the batch."""
    _, items_of, into = FORMS[form]

    def change(x):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.fold_in(x, batch)
        if x.shape == () and jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return x + 1 if jnp.issubdtype(x.dtype, jnp.integer) else x * 0.5 + batch

    return into(state, jax.tree.map(change, items_of(state)))


def batches():
    return iter(grain.MapDataset.range(99).shuffle(seed=0).to_iter_dataset())


def old_manager(folder):
    options = ocp.CheckpointManagerOptions(
        step_prefix="checkpoint",
        step_format_fixed_length=6,
        best_fn=lambda x: x["loss"],
        best_mode="min",
    )
    return ocp.CheckpointManager(folder, options=options)


def old_life(form, folder, last, seed):
    make, items_of, into = FORMS[form]
    state, data, meta, count = make(seed), batches(), {"epoch": 0, "name": "x"}, 0
    with old_manager(folder) as manager:
        start = manager.latest_step() or 0
        if start:
            wanted = {name: ocp.args.StandardRestore(x) for name, x in items_of(state).items()}
            wanted |= {
                "meta": ocp.args.JsonRestore(),
                "data": grain.checkpoint.CheckpointRestore(data),
            }
            items = manager.restore(start, args=ocp.args.Composite(**wanted))
            state, meta = into(state, items), items["meta"]
            count = manager.metadata(start).custom_metadata["count"]
        for step in range(start + 1, last + 1):
            batch = next(data)
            state, meta, count = (
                trained(form, state, batch),
                meta | {"epoch": meta["epoch"] + 1},
                count + 2,
            )
            items = {name: ocp.args.StandardSave(x) for name, x in items_of(state).items()}
            items |= {
                "meta": ocp.args.JsonSave(meta),
                "data": grain.checkpoint.CheckpointSave(data),
            }
            more = {"metrics": {"loss": batch}, "custom_metadata": {"count": count}}
            manager.save(step, args=ocp.args.Composite(**items), **more)
    return items_of(state), meta, count


def old_life_on_v1(form, folder, last, seed):
    make, items_of, into = FORMS[form]
    state, data, meta, count = make(seed), batches(), {"epoch": 0, "name": "x"}, 0
    with v1.training.Checkpointer(folder) as manager:
        start = manager.latest.step if manager.latest else 0
        if start:
            items = manager.load_checkpointables(
                start, items_of(state) | {"meta": meta, "data": data}
            )
            state, meta = into(state, items), items["meta"]
            count = manager.checkpointables_metadata(start).custom_metadata["count"]
        for step in range(start + 1, last + 1):
            batch = next(data)
            state, meta, count = (
                trained(form, state, batch),
                meta | {"epoch": meta["epoch"] + 1},
                count + 2,
            )
            items = items_of(state) | {"meta": meta, "data": data}
            manager.save_checkpointables(
                step, items, metrics={"loss": batch}, custom_metadata={"count": count}
            )
    return items_of(state), meta, count


def our_life(job, form, folder, last, seed):
    make, data = FORMS[form][0], batches()
    with job.open_manager(folder, lambda: make(seed)) as manager:
        restored = manager.restore_or_init(extras={"data": data})
        state, meta, count = restored.state, restored.extras["meta"], restored.extras["count"]
        for _ in manager.until(last):
            batch = next(data)
            state, meta, count = (
                trained(form, state, batch),
                meta | {"epoch": meta["epoch"] + 1},
                count + 2,
            )
            manager.save(state, extras={"meta": meta, "count": count}, metrics={"loss": batch})


def adopted(project, form, folder):
    printed = project.ok(
        "init", f"{__name__}:{FORMS[form][0].__name__}", "--name", "job", "--from", folder
    )
    assert all(f'"{name}"' in printed.out for name in ("meta", "data", "count"))
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    return project.load()


@pytest.mark.slow
@pytest.mark.floors
@pytest.mark.filterwarnings("ignore:.*lacks 2 leaves of nnx_aux")  # The old code saves no streams.
@pytest.mark.parametrize(
    ("form", "old"),
    [
        *((form, old_life) for form in ("plain", "linen", "nnx", "pure", "params")),
        *((form, old_life_on_v1) for form in ("several", "boxed", "nnx", "adapters")),
    ],
)
def test_taking_turns(project, form, old):
    if form == "several":
        warnings_of_keys = pytest.warns(schemagen.SchemagenWarning, match="lacks 1 leaf")
    else:
        warnings_of_keys = contextlib.nullcontext()
    folder, alone = project.root / "run", project.root / "alone"
    first, second, third = sorted(random.Random(form).sample(range(1, 5), 3))
    old(form, folder, first, 0)
    job = adopted(project, form, folder)
    with warnings_of_keys:
        our_life(job, form, folder, second, 7)
        old(form, folder, third, 8)
        our_life(job, form, folder, 5, 9)
    (items, *rest), (expected, *expected_rest) = old(form, folder, 6, 10), old(form, alone, 6, 0)
    assert rest == expected_rest and names(folder) == names(alone)
    assert_same_arrays(tree_leaves(items), tree_leaves(expected))
    assert [x.metrics for x in schemagen.steps(folder)] == [
        x.metrics for x in schemagen.steps(alone)
    ]


@pytest.mark.parametrize("old", [old_life, old_life_on_v1])
def test_the_tools_see_all_of_a_step(project, old):
    folder = project.root / "run"
    old("nnx", folder, 3, 0)
    job = adopted(project, "nnx", folder)
    shown = json.loads(run("show", folder, "--format", "json").out)["extra_values"]
    assert (shown["meta"], shown["count"]) == ({"epoch": 3, "name": "x"}, 6)
    losses = {info.step: info.metrics["loss"] for info in schemagen.steps(folder)}
    assert job.restore(folder, modules, step=Best("loss")).number == min(losses, key=losses.get)
    with (
        job.open_manager(folder, modules) as manager,
        pytest.raises(schemagen.MismatchError, match="data"),
    ):
        manager.restore_or_init()

    project.ok("copy", folder, "copied")
    assert run("diff", folder, "copied").code == 0
    data, expected = batches(), list(batches())[3]
    restored = job.restore("copied", modules, extras={"data": data})
    assert (restored.extras["meta"]["epoch"], restored.extras["count"], next(data)) == (
        3,
        6,
        expected,
    )

    project.ok("average", folder, "mean", "--last", 2, "--schema", "job")
    kernels = [
        job.restore(folder, modules, step=n).state["model"].layers[0].kernel[...] for n in (2, 3)
    ]
    with job.open_manager("next", modules) as manager:
        mean = manager.restore_or_init(init_from="mean").state["model"].layers[0].kernel[...]
    assert np.allclose(mean, sum(kernels) / 2)

    project.ok("export", folder, "weights", "--schema", "job")
    assert np.array_equal(
        load_file("weights/model.safetensors")["model.layers.0.kernel"], kernels[1]
    )
    imported = job.import_weights("weights", lambda: modules(5)).state
    assert np.array_equal(imported["model"].layers[0].kernel[...], kernels[1])


def test_orbax_finds_the_best_of_our_steps_and_we_tidy_its_names(tmp_path):
    job = generate("all: Params = Params()", 'items={"train": ""}, step_name="checkpoint_{:06d}"')
    with job.open_manager(tmp_path, history.state, keep=3) as manager:
        for step in manager.until(5):
            manager.save(history.state(a=step), metrics={"loss": abs(step - 4) + 1})
        manager.rollback(4)
    schemagen.add_metrics(tmp_path, 3, {"loss": 0})
    assert names(tmp_path) == [
        "checkpoint_000003",
        "checkpoint_000004",
        "checkpoint_000005.rolled-back",
    ]
    assert list(schemagen.prune(tmp_path, keep=1, set_aside=True, dry_run=True).kept) == [4]
    schemagen.prune(tmp_path, set_aside=True)
    with old_manager(tmp_path) as manager:
        assert manager.best_step() == 3


@pytest.mark.parametrize(
    "options",
    [
        'items={"a": "x", "b": "x"}',
        'items={"a": "", "a/b": "x"}',
        'items={"../a": ""}',
        'step_name="{}.ckpt"',
        'items={"a": ""}, layout="linen"',
    ],
)
def test_a_layout_that_cannot_be_is_refused(options):
    with pytest.raises(schemagen.SchemaError):
        eval(f"schemagen.Options({options})")


class Tokenizer:
    def __init__(self, words=""):
        self.words = words

    def save(self, folder):
        (folder / "vocab").mkdir()
        (folder / "vocab/words.txt").write_text(self.words)

    def load(self, folder):
        self.words = (folder / "vocab/words.txt").read_text()


def test_an_extra_with_files_of_its_own(tmp_path):
    job = history.job()
    with job.open_manager(tmp_path / "run", history.state) as manager:
        manager.restore_or_init(extras={"tokenizer": Tokenizer("a b")})
        manager.save(history.state(a=1), step=1)
    schemagen.copy(tmp_path / "run", tmp_path / "copy")
    restored = job.restore(tmp_path / "copy", history.state, extras={"tokenizer": Tokenizer()})
    assert restored.extras["tokenizer"].words == "a b"
    (tmp_path / "run/1/tokenizer/vocab/words.txt").write_text("a c")
    assert "words.txt" in run("verify", tmp_path / "run").out
    with pytest.raises(schemagen.DamageError, match=r"words\.txt"):
        schemagen.copy(tmp_path / "run", tmp_path / "other")


def test_a_fork_goes_on_from_a_step_and_stands_alone(tmp_path):
    job, start = history.job("a"), Base(tmp_path / "run", step=2)
    for step in (1, 2, 3):
        job.save(
            tmp_path / "run",
            history.state(a=7, b=step),
            step=step,
            extras={"n": step},
            config={"lr": 1},
        )
    with job.open_manager(tmp_path / "fork", history.state, config={"lr": 2}) as manager:
        with pytest.raises(schemagen.ConfigError):
            manager.restore_or_init(fork_from=start)
        restored = manager.restore_or_init(fork_from=start, accept=["lr"])
        history.assert_holds(restored.state, a=7, b=2)
        assert [manager.save(history.state(a=7, b=30)) for _ in manager.until(3)] == [True]
    shutil.rmtree(tmp_path / "run")
    with job.open_manager(tmp_path / "fork", history.state, config={"lr": 2}) as manager:
        restored = manager.restore_or_init(fork_from=start)
    history.assert_holds(restored.state, a=7, b=30)
    origin = schemagen.steps(tmp_path / "fork")[0].origin
    assert (restored.extras, origin.step, origin.location) == ({"n": 2}, 2, str(tmp_path / "run/2"))
    assert f"Origin: {origin.location}" in run("show", tmp_path / "fork").out


def test_a_role_without_leaves_may_be_named_for_a_copy(tmp_path):
    history.job().save(tmp_path / "run", history.state(), step=1)
    assert run("copy", tmp_path / "run", tmp_path / "out", "--only", "params,aux").code == 0


OLD_TRAINER = """
import sys, numpy as np, orbax.checkpoint as ocp
with ocp.CheckpointManager(sys.argv[1]) as manager:
    start, state = manager.latest_step() or 0, {"w": np.zeros(3)}
    start *= sys.argv[2] != "replays"
    if start:
        state = manager.restore(start, args=ocp.args.StandardRestore(state))
    for since_start, step in enumerate(range(start + 1, 5), 1):
        state = {"w": state["w"] + (since_start if sys.argv[2] == "forgets" else step)}
        manager.save(step, args=ocp.args.StandardSave(state))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code", "text"),
    [("none", 0, "exactly"), ("forgets", 1, "step 3"), ("replays", 1, "did not resume")],
)
def test_check_resume_judges_a_trainer_without_schemagen(fault, code, text):
    result = run("check-resume", "--", sys.executable, "-c", OLD_TRAINER, "{run}", fault)
    assert (result.code, text in result.out) == (code, True), result.text
