"""States that release 0.1 did not route. That release wrote fixtures/overlooked with this file."""

import sys
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from flax.training.train_state import TrainState

from tests.support.project import Project
from tests.support.states import Bag


@struct.dataclass
class Scale:
    value: float


class Linen(TrainState):
    stats: Any
    teacher: Any
    scratch: Any


def linen(seed=9, last="head"):
    def full(offset):
        return jnp.full(2, seed + offset, jnp.float32)

    tx, params = optax.sgd(0.5, momentum=0.5), {"params": {last: full(0), "empty": jnp.zeros(0)}}
    state = Linen.create(
        apply_fn=None, params=params, tx=tx, stats=full(1), teacher=full(2), scratch=full(3)
    )
    return state.apply_gradients(grads=params)


def graph(seed=9):
    stats = nnx.Variable({"mean": jnp.full(2, seed), "last": jnp.full(2, seed)})
    return {
        "model": Bag(stats=stats),
        "scale": Scale(float(seed)),
        "rng": np.random.default_rng(seed),
    }


SCHEMAS = {
    linen: """
params: Params = Params(under="params")
opt_state: OptState = OptState(under="opt_state")
step: Step = Step(under="step")
stats: Aux = Aux(under="stats")
teacher: Frozen = Frozen(under="teacher")
scratch: Ephemeral = Ephemeral(under="scratch")
""",
    graph: """
aux: Aux = Aux(under=["model", "scale"])
last: Ephemeral = Ephemeral(under="model/stats/last")
""",
}

if __name__ == "__main__":
    project = Project(Path(sys.argv[1]).resolve())
    for make, fields in SCHEMAS.items():
        project.schema(fields, f'factory="tests.release.overlooked:{make.__name__}"', make.__name__)
    project.ok("build")
    project.ok("lock")
    for make in SCHEMAS:
        project.load(make.__name__).save(project.root / make.__name__, make(1), step=1)
