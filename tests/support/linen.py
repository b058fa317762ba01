"""A Linen model, its NNX twin, and the optimizers on which the two are compared."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

from tests.support.optimizers import optimizers
from tests.support.states import batch, with_optimizer


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(jnp.tanh(nn.Dense(3, name="stem")(x)))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Linear(4, 3, rngs=rngs)
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(jnp.tanh(self.stem(x)))


ADAMW = optimizers(optax.linear_schedule(0.1, 0.01, 9))["adamw"]


def linen_state(seed=0, tx=ADAMW):
    variables = LinenNet().init(jax.random.key(seed), batch(0))
    return TrainState.create(apply_fn=LinenNet.apply, params=variables, tx=tx)


def nnx_state(seed=0, tx=ADAMW):
    return with_optimizer(NnxNet(nnx.Rngs(seed)), tx)


@jax.jit
def _update(state, x):
    grads = jax.grad(lambda p: jnp.mean((LinenNet().apply(p, x) - 0.5) ** 2))(state.params)
    return state.apply_gradients(grads=grads)


def linen_step(state, step):
    return _update(state, batch(step))


def trained_linen(tx=ADAMW, steps=3):
    state = linen_state(0, tx)
    for step in range(steps):
        state = linen_step(state, step)
    return state
