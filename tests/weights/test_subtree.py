"""`export --only`: one subtree, without its prefix or in the place of the model."""

import numpy as np
import pytest
from safetensors.numpy import load_file

FIELDS = """\
params: Params = Params(under="params")
ema: {role} = {role}(under="averages/ema")
stats: Aux = Aux(under="stats")
"""
MAPPING = 'mappings={"hf": [Tensor("fc.weight", "params/fc/w", "o i -> i o"), Tensor("fc.bias", "params/fc/b")]}'


def layer(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {"fc": {"w": random.random((2, 3)).astype(dtype), "b": random.random(3).astype(dtype)}}


def export(project, only, role="Params", options="", ema=None):
    project.schema(FIELDS.format(role=role), options)
    project.ok("build")
    state = {"params": layer(0, np.float16), "averages": {"ema": ema or layer(1)}}
    project.load().save("run", state | {"stats": np.ones(2)}, step=1)
    return project.run("export", "run", "out", "--schema=job", "--only", only)


def assert_exported(expected):
    tensors = load_file("out/model.safetensors")
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        assert tensors[name].dtype == array.dtype and np.array_equal(tensors[name], array)


@pytest.mark.parametrize("role", ["Params", "Aux", "OptState"])
def test_without_a_mapping_the_prefix_is_dropped(project, role):
    assert export(project, "averages/ema/", role).code == 0
    assert_exported({"fc.w": layer(1)["fc"]["w"], "fc.b": layer(1)["fc"]["b"]})


@pytest.mark.parametrize(
    ("only", "values"), [("averages/ema", layer(1)), ("params", layer(0, np.float16))]
)
def test_with_a_mapping_it_takes_the_models_names(project, only, values):
    result = export(project, only, options=MAPPING)
    assert result.code == 0, result.err
    assert_exported({"fc.weight": values["fc"]["w"].T, "fc.bias": values["fc"]["b"]})


def test_an_ema_that_lacks_a_weight_is_not_mixed_with_the_model(project):
    result = export(project, "averages/ema", options=MAPPING, ema={"fc": {"w": np.ones((2, 3))}})
    assert result.code == 2 and "params/fc/b" in result.err


def test_a_mistyped_path(project):
    assert "did you mean 'averages/ema'" in export(project, "averages/emma").err
