"""A run with all that release 0.4 guessed at, as it lies in `stored/0.4.0/guessed`.

That release wrote it, with `python -m tests.release.guessed FOLDER`.
"""

import enum
import os
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import omegaconf
import optax
from flax import nnx

from tests.support.project import generate
from tests.support.states import Bag

FIELDS = 'params: Params = Params("nnx.Param", under="model")\naux: Aux = Aux()'
TOKEN = "Zq8xK2mP9vT4bN7cL1wR5yH3"


class Phase(enum.Enum):
    WARM, ANNEAL = 1, 2


def make():
    statics = {"beta": 0.0, "losses": [], "phase": Phase.WARM, "note": "never changed"}
    _, norms = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema")
    return {"model": Bag(w=nnx.Param(jnp.zeros(2)), warm=True, **statics), "norms": norms}


def config(**more):
    os.environ["GUESSED_ROOT"] = "/data"
    paths = omegaconf.OmegaConf.create({"root": "${oc.env:GUESSED_ROOT}"})
    return {"paths": paths, "data": "https://host/c4?split=train", "gemini_key": TOKEN, **more}


def write(folder):
    settings = config(schedule=optax.cosine_decay_schedule(0.1, 100))
    with generate(FIELDS).open_manager(folder, make, config=settings) as manager:
        state = manager.restore_or_init().state
        for step in manager.until(3):
            model = state["model"]
            model.w[...] += 1
            model.beta, model.phase, model.warm = step / 2, Phase.ANNEAL, False
            model.losses.append(step)
            state["norms"] = jax.tree.map(lambda x, n=step: jnp.full_like(x, n), state["norms"])
            manager.save(state)
        manager.rollback(2)  # Which leaves a record.


if __name__ == "__main__":
    write(sys.argv[1])
