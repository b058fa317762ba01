"""The role of a leaf decides whether an export holds it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import schemagen
from tests.support.project import generate
from tests.support.states import Bag, Counter

FIELDS = 'params: Params = Params("nnx.Param")\naux: Aux = Aux()'
STATISTICS = {"batch_stats.mean", "model.router_bias", "normalizer.count", "model.seen"}


def make(value=0.0):
    model = Bag(
        w=nnx.Param(jnp.full(2, value)),
        router_bias=Counter(jnp.full(2, value)),
        seen=Counter(jnp.int32(value)),
        dropout=nnx.Dropout(0.1, rngs=nnx.Rngs(0)),
    )
    statistics = {"batch_stats": {"mean": jnp.full(2, value)}, "normalizer": {"count": value}}
    return {"model": model, "key": jax.random.PRNGKey(0), **statistics}


def test_without_a_mapping_it_holds_every_aux_leaf_but_random_state(tmp_path):
    job = generate(FIELDS)
    job.export_weights(tmp_path, make(3.0))
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors.keys() == {"model.w", *STATISTICS}
    assert all((tensor == 3).all() for tensor in tensors.values())
    state = job.import_weights(tmp_path, make).state
    assert (
        state["batch_stats"]["mean"][0] == state["normalizer"]["count"] == state["model"].w[0] == 3
    )


def test_weights_without_statistics_still_import(tmp_path):
    save_file({"model.w": np.full(2, 3, "f4")}, tmp_path / "model.safetensors")
    restored = generate(FIELDS).import_weights(tmp_path, make)
    assert restored.state["model"].w[0] == 3 and "batch_stats/mean" in restored.report.initialized


def test_with_a_mapping_a_floating_aux_leaf_needs_a_tensor(tmp_path):
    job = generate(FIELDS, 'mappings={"hf": [Tensor("w", "model/w")]}')
    with pytest.raises(schemagen.MismatchError) as refusal:
        job.export_weights(tmp_path, make(3.0))
    assert set(refusal.value.problems) == {
        "batch_stats/mean",
        "model/router_bias",
        "normalizer/count",
    }
    job.export_weights(tmp_path, make(3.0), leave_out=refusal.value.problems)
    assert list(load_file(tmp_path / "model.safetensors")) == ["w"]


def test_the_command_leaves_out_what_it_is_told_to(project):
    project.schema(FIELDS)
    project.ok("build")
    project.load().save("run", {"ema": make(3.0), "train_state": make(2.0)}, step=1)
    project.ok("export", "run", "out", "--schema", "job", "--leave-out", "train_state")
    tensors = load_file("out/model.safetensors")
    assert tensors.keys() == {f"ema.{name}" for name in {"model.w", *STATISTICS}}
    assert all((tensor == 3).all() for tensor in tensors.values())
