"""One config in each kind of container. As a script, it prints their plain forms."""

import argparse
import dataclasses
import enum
import functools
import json
import pathlib
import types

import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import omegaconf
import pydantic

from schemagen.plan.spec import Spec
from schemagen.state.config_values import read_config


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Optimizer:
    lr: float
    betas: tuple = (0.9, 0.99)


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    seed: int
    optimizer: Optimizer


class Model(pydantic.BaseModel):
    seed: int
    optimizer: Optimizer


def to_plain(config, **options):
    return read_config(config, Spec("job", (), **options)).values


def plain(lr):
    return {"seed": 0, "optimizer": {"lr": lr, "betas": [0.9, 0.99]}}


def interpolated(lr):
    return omegaconf.OmegaConf.create(
        {"seed": 0, "optimizer": {"lr": lr, "betas": [0.9, "${oc.decode:'0.99'}"]}}
    )


KINDS = {
    "dict": plain,
    "dataclass": lambda lr: Settings(0, Optimizer(lr)),
    "pydantic": lambda lr: Model(seed=0, optimizer=Optimizer(lr)),
    "argparse": lambda lr: argparse.Namespace(seed=np.int64(0), optimizer=Optimizer(lr)),
    "ConfigDict": lambda lr: ml_collections.ConfigDict(plain(lr)),
    "FrozenConfigDict": lambda lr: ml_collections.FrozenConfigDict(plain(lr)),
    "OmegaConf": interpolated,
    "mixed": lambda lr: types.SimpleNamespace(seed=0, optimizer=interpolated(lr).optimizer),
}

ODD = {
    "set": {"b", "a", "c", 3, frozenset({"x", "y"})},
    "enum": Mode.FAST,
    "path": pathlib.Path("data/train"),
    "dtypes": [jnp.bfloat16, np.float32, np.dtype("int8")],
    "class": Optimizer,
    "functions": [jax.nn.gelu, jax.nn.relu, jnp.tanh, np.tanh],
    "partial": functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    "nan": [float("nan"), np.inf],
    "array": jnp.arange(2),
    "spec": jax.P("data", None),
    "keys": {1: "one", Mode.FAST: "fast"},
}

if __name__ == "__main__":
    print(json.dumps([to_plain(ODD), *(to_plain(make(0.1)) for make in KINDS.values())]))
