"""`schemagen init`."""

import pkgutil
import subprocess
import sys

import optax
import pytest
from flax import nnx

from tests.support.states import Bag, assert_same, leaves, with_optimizer


def lora(tx=None):
    model = Bag(layer=nnx.LoRALinear(4, 4, lora_rank=1, rngs=nnx.Rngs(0)))
    return with_optimizer(model, tx or optax.adam(0.1), nnx.LoRAParam)


def lora_with_sgd():
    return lora(optax.sgd(0.1))


@pytest.mark.parametrize("make", [lora, lora_with_sgd])
def test_what_no_optimizer_trains_is_frozen(project, make):
    project.ok("init", f"{__name__}:{make.__name__}", "--name", "job")
    project.ok("build")
    project.ok("lock")
    project.ok("lint")
    job = project.load()
    assert list(leaves(job.partition(make()).base)) == ["model/layer/bias", "model/layer/kernel"]
    assert list(job.to_checkpoint(make())["params"]["model"]["layer"]) == ["lora"]


def test_init_never_overwrites(project):
    file = project.write("schemas/training.py", "# mine, for schemagen")
    assert (project.run("init").code, file.read_text()) == (2, "# mine, for schemagen")


@pytest.mark.parametrize(
    "factory",
    [
        "examples.train:make_state",
        "examples.gan:make_state",
        "tests.cli.test_init:model_alone",
    ],
)
def test_init_fits_a_factory(project, factory):
    for command in (["init", factory], ["build"], ["lock"]):
        project.ok(*command)
    assert project.findings("lint") == []
    make = pkgutil.resolve_name(factory)
    module = project.load("training")
    module.save("run", make(1), step=1)
    assert_same(module.restore("run", make).state, make(1))


def model_alone(seed=0):
    return nnx.Linear(2, 2, rngs=nnx.Rngs(seed))


@pytest.mark.slow
def test_a_factory_that_imports_nnx_when_it_is_called_needs_no_mesh(project):
    project.write(
        "late.py",
        "def make_state():\n"
        "    import jax.numpy as jnp\n"
        "    from flax import nnx\n"
        "    return {'w': nnx.Param(jnp.ones(4), out_sharding=('data',))}\n",
    )
    command = [sys.executable, "-m", "schemagen", "init", "late:make_state"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Params" in (project.root / "schemas/training.py").read_text()
