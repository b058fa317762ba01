"""The state of a GAN: two networks, two optimizers and an EMA of the generator."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from generated import gan


def mlp(sizes: tuple[int, int, int], rngs: nnx.Rngs) -> nnx.Sequential:
    first, last = nnx.Linear(*sizes[:2], rngs=rngs), nnx.Linear(*sizes[1:], rngs=rngs)
    return nnx.Sequential(first, nnx.relu, last)


def make_state(seed: int = 0) -> dict[str, Any]:
    rngs = nnx.Rngs(seed)
    generator, critic = mlp((4, 16, 2), rngs), mlp((2, 16, 1), rngs)
    return {
        "generator": generator,
        "critic": critic,
        "ema": nnx.clone(generator),
        "gen_opt": nnx.Optimizer(generator, optax.adam(1e-3), wrt=gan.filters.generator),
        "disc_opt": nnx.Optimizer(critic, optax.rmsprop(1e-3), wrt=gan.filters.critic),
        "noise": nnx.Rngs(seed + 1),
    }


@nnx.jit
def train_step(state: dict[str, Any]) -> None:
    generator, critic = state["generator"], state["critic"]
    real, latent = 2 + state["noise"].normal((8, 2)), state["noise"].normal((8, 4))
    fake = generator(latent)
    for _ in range(2):  # So the optimizers' counts differ, and the schema says which is the step.
        grads = nnx.grad(lambda c: jnp.mean(nnx.softplus(c(fake)) + nnx.softplus(-c(real))))(critic)
        state["disc_opt"].update(critic, grads)
    grads = nnx.grad(lambda g, c: jnp.mean(nnx.softplus(-c(g(latent)))))(generator, critic)
    state["gen_opt"].update(generator, grads)
    pair = nnx.state(state["ema"]), nnx.state(generator)
    nnx.update(state["ema"], jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, *pair))
