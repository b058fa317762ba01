"""`schemagen init`."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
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


TRAINER = """
from flax import nnx
import optax
{imports}

def make_state():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return dict(model=model, optimizer=nnx.Optimizer(model, optax.adam(0.1), wrt=filters.params))
"""


@pytest.mark.parametrize(
    ("imports", "name"),
    [
        ("from generated import training\nfilters = training.filters", "training"),
        ("from generated.pretrain import filters", "pretrain"),
    ],
)
def test_init_on_a_trainer_that_already_imports_generated(project, monkeypatch, imports, name):
    # This repository has a `generated` of its own.
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not is_repository(path)])
    for module in list(sys.modules):
        if module.partition(".")[0] == "generated":
            monkeypatch.delitem(sys.modules, module)
    project.write("trainer.py", TRAINER.format(imports=imports))
    assert f"schemas/{name}.py" in project.ok("init", "trainer:make_state").out
    assert not (project.root / "generated").exists()
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []


def is_repository(path):
    return Path(path, "generated", "__init__.py").exists()


def keras_state(value=0):
    array = jnp.full(2, value, jnp.float32)
    adam = {"iteration": jnp.uint32(value), "learning_rate": jnp.float32(0.1)}
    return {
        "trainable_variables": {"net": {"dense": {"kernel": array}}},
        "non_trainable_variables": {"net": {"norm": {"moving_mean": array}}},
        "optimizer_variables": {"adam": adam | {"net_dense_kernel_momentum": array}},
        "metrics_variables": {"loss": {"count": jnp.float32(value), "total": jnp.float32(value)}},
    }


def test_init_fits_a_keras_state_tree(project):
    for command in (["init", f"{__name__}:keras_state"], ["build"], ["lock"]):
        project.ok(*command)
    assert project.findings("lint") == []
    assert (project.root / "schemas/training.py").read_text().splitlines()[-4:] == [
        '    params: Params = Params(under="trainable_variables")',
        '    opt_state: OptState = OptState(under="optimizer_variables")',
        '    step: Step = Step(under="optimizer_variables/adam/iteration")',
        '    aux: Aux = Aux(under=["metrics_variables", "non_trainable_variables"])',
    ]
    module = project.load("training")
    module.save("run", keras_state(3))
    restored = module.restore("run", keras_state)
    assert restored.number == 3
    assert_same(restored.state, keras_state(3))


def test_a_train_state_inside_a_tuple_is_split(project):
    project.write(
        "runner.py",
        "import jax\n"
        "from tests.support.linen import linen_state\n"
        "def make():\n"
        "    return (linen_state(), jax.random.key(0))\n",
    )
    project.ok("init", "runner:make")
    text = (project.root / "schemas/training.py").read_text()
    for line in ('Params(under="0/params")', 'Step(under="0/step")', '(under="0/opt_state")'):
        assert line in text
