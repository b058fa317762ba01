"""`health` on real training: it names what went wrong, and is quiet when nothing did."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import schemagen
from tests.support import plain_orbax
from tests.support.project import generate, run, standard
from tests.support.states import Bag, batch, train_step, with_optimizer


class Net(nnx.Module):
    def __init__(self, norm_dtype=jnp.float32, is_cut=False, has_lora=False):
        rngs = nnx.Rngs(0)
        self.is_cut = is_cut
        self.stem = nnx.Linear(4, 16, rngs=rngs)
        self.norm = nnx.RMSNorm(16, param_dtype=norm_dtype, rngs=rngs)
        self.middle = nnx.Linear(16, 16, rngs=rngs)
        if has_lora:
            self.middle = nnx.LoRALinear(16, 16, lora_rank=2, rngs=rngs)
        self.head = nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        hidden = self.stem(x)
        if self.is_cut:
            hidden = jax.lax.stop_gradient(hidden)
        return self.head(jnp.tanh(self.middle(self.norm(hidden)))) - jnp.sin(x)


def train(folder, state, steps, change=lambda model, step: None, **options):
    with standard().open_manager(folder, state, **options) as manager:
        for step in range(1, steps + 1):
            loss = train_step(state, step)
            change(state["model"], step)
            manager.save(state, metrics={"loss": loss})


def findings(folder):
    result = run("health", folder, "--format=json")
    found = json.loads(result.out)["findings"]
    assert result.code == bool(found), result.err
    return [(each["rule"], each["step"], each["paths"], each["rollback"]) for each in found]


def growing(factors):
    def change(model, step):
        model.middle.kernel[...] *= factors.get(step, 1)

    return change


def test_updates_that_bfloat16_rounds_away(tmp_path):
    state = with_optimizer(Net(norm_dtype=jnp.bfloat16), optax.adam(1e-3))
    train(tmp_path, state, 300, every=50, keep=1)
    assert (state["model"].norm.scale[...] == 1).all()
    assert findings(tmp_path) == [("never-trained", 300, ["model/norm/scale"], None)]
    assert "rounded away in bfloat16" in run("health", tmp_path).out


@pytest.mark.parametrize("tx", [optax.adamw(1e-3), optax.sgd(0.01, 0.9), optax.adagrad(0.01)])
def test_a_layer_behind_a_stop_gradient(tmp_path, tx):
    train(tmp_path, with_optimizer(Net(is_cut=True), tx), 30, every=10)
    paths = ["model/stem/bias", "model/stem/kernel"]
    assert findings(tmp_path) == [("never-trained", 30, paths, None)]


@pytest.mark.parametrize(
    ("factors", "began"),
    [({23: 100}, 25), ({7: 100}, 10), (dict.fromkeys(range(21, 51), 1.166), 25)],
    ids=["sudden", "early", "gradual"],
)
def test_a_layer_that_grew_at_a_time_that_is_deleted(tmp_path, factors, began):
    state = with_optimizer(Net(), optax.adam(1e-3))
    train(tmp_path, state, 70, growing(factors), every=5, keep=2)
    assert findings(tmp_path) == [("jumped", began, ["model/middle/kernel"], None)]
    assert f"No checkpoint from before step {began} is left" in run("health", tmp_path).out


@pytest.mark.filterwarnings("ignore:.*saved with NaN")
def test_the_advised_rollback_lies_before_the_jump_and_clears_the_findings(tmp_path):
    state = with_optimizer(Net(), optax.adam(1e-3))
    train(tmp_path, state, 40, growing({23: 100, 33: np.nan}), every=5)
    diverged, jumped = findings(tmp_path)
    assert (diverged[:2], diverged[3]) == (("diverged", 35), 20)
    assert jumped == ("jumped", 25, ["model/middle/kernel"], 20)
    assert f"schemagen rollback {tmp_path} 20" in run("health", tmp_path).out
    assert run("rollback", tmp_path, 20).code == 0
    assert findings(tmp_path) == []


def test_a_thinned_checkpoint_is_not_advised(tmp_path):
    state = with_optimizer(Net(), optax.adam(1e-3))
    train(tmp_path, state, 40, growing({23: 100}), every=5, keep_every=10, thin=True)
    assert findings(tmp_path)[0][3] is None
    assert "init_from=" in run("health", tmp_path).out


def only_kernels(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


WARM_UP = optax.linear_schedule(0, 3e-2, 60)
HEALTHY = {
    "warm-up": lambda: with_optimizer(Net(), optax.adam(WARM_UP)),
    "lora": lambda: with_optimizer(Net(has_lora=True), optax.adam(WARM_UP), nnx.LoRAParam),
    "masked": lambda: with_optimizer(
        Net(), optax.chain(optax.masked(optax.scale_by_adam(), only_kernels), optax.scale(-0.01))
    ),
    "zeroed": lambda: with_optimizer(
        Net(), optax.chain(optax.adam(1e-2), optax.masked(optax.set_to_zero(), only_kernels))
    ),
    "decay": lambda: with_optimizer(Net(), optax.adamw(1e-2, weight_decay=5)),
    "factored": lambda: with_optimizer(Net(), optax.adafactor(1e-2, min_dim_size_to_factor=4)),
    "accumulated": lambda: with_optimizer(Net(), optax.MultiSteps(optax.adam(1e-2), 4)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_finding_at_any_time(tmp_path, name):
    state = HEALTHY[name]()
    with standard().open_manager(tmp_path, state, keep=1) as manager:
        for step in range(101):
            if step in (0, 1, 2, 3, 4, 8, 12, 20, 100):
                manager.save(state)
                manager.wait()
                assert findings(tmp_path) == [], step
            train_step(state, step)


def test_a_mask_of_infinities_is_no_divergence_but_one_more_is(tmp_path):
    job = generate('w: Params = Params(under="w")')
    for step in (1, 2):
        job.save(tmp_path, {"w": np.array([-np.inf, 1, step])}, step=step)
    assert findings(tmp_path) == []
    job.save(tmp_path, {"w": np.array([-np.inf, 1, np.inf])}, step=3)
    assert findings(tmp_path) == [("diverged", 3, ["w"], 2)]


def test_a_folder_of_runs_is_refused_with_the_name_of_one(tmp_path):
    standard().save(tmp_path / "first", with_optimizer(Net(), optax.adam(0.1)))
    assert f"Pass one of them, such as {tmp_path}/first." in run("health", tmp_path).err


def test_a_run_of_plain_orbax(tmp_path):
    for step, scale in enumerate([1, 1.1, 150], 1):
        params = {"good": batch(0), "bad": scale * batch(1)}
        plain_orbax.save(tmp_path, step, state={"params": params})
    assert findings(tmp_path) == [("jumped", 3, ["params/bad"], 2)]


def test_a_large_model_fits_on_a_screen(tmp_path):
    def block():
        return Bag(q=Bag(kernel=nnx.Param(batch(0))), k=Bag(kernel=nnx.Param(batch(1))))

    model = Bag(embed=block(), layers=nnx.List([block() for _ in range(80)]))
    standard().save(tmp_path, {"model": model}, step=1)
    model.layers[41].q.kernel.set_value(100 * batch(0))
    standard().save(tmp_path, {"model": model}, step=2)
    lines = run("health", tmp_path).out.splitlines()
    assert lines[1].strip() == "model/layers/41/q/kernel" and len(lines) <= 30
    assert [line.split()[:2] for line in lines[2:] if "jumped" in line] == [
        ["model/layers/40..43", "▁█"]
    ]


def test_the_plot_has_the_modules_the_metrics_and_the_finding(tmp_path):
    folder = tmp_path / "$run_$"
    train(folder, with_optimizer(Net(), optax.adam(1e-3)), 15, growing({12: 100}), every=5)
    schemagen.add_metrics(folder, 10, {"bleu": 3})
    assert run("health", folder, "--plot", tmp_path / "health.SVG").code == 1
    drawn = (tmp_path / "health.SVG").read_text()
    assert all(text in drawn for text in ("model/middle", "loss", "bleu", "jumped at step 15"))


def test_a_plot_that_cannot_be_made_is_refused_first(tmp_path, monkeypatch):
    assert "such as health.png" in run("health", tmp_path, "--plot=health.txt").err
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert 'pip install ".[plot]"' in run("health", tmp_path, "--plot=health.png").err


@pytest.mark.filterwarnings("ignore:.*saved with NaN")
def test_diff_lists_the_most_changed_leaf_first(tmp_path):
    job = generate('w: Params = Params(under="w")')
    first = {"a": np.full(4, 100.0), "b": np.zeros(4), "c": np.ones(4), "d": np.ones(4)}
    second = {
        "a": first["a"] + 50,
        "b": first["b"] + 1,
        "c": first["c"] * 3,
        "d": np.nan * first["d"],
    }
    job.save(tmp_path, {"w": first}, step=1)
    job.save(tmp_path, {"w": second}, step=2)
    result = run("diff", tmp_path / "1", tmp_path / "2", "--values", "--format=json")
    rows = [(row["path"], row["relative"]) for row in json.loads(result.out)["differences"]]
    assert rows == [("w/d", "NaN"), ("w/c", 2), ("w/a", 0.5), ("w/b", "Infinity")]
