"""PPO on a contextual bandit. The state is a dataclass of plain arrays, with no NNX in it.

python -m examples.ppo runs/ppo --steps 40
"""

import argparse
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from generated import ppo

ACTIONS, BATCH, RATE, EPOCHS = 4, 64, 3e-2, 2
CONFIG = {"batch": BATCH, "rate": RATE, "epochs": EPOCHS}
POLICY, VALUE = nn.Dense(ACTIONS), nn.Dense(1)
TX = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(RATE))


@struct.dataclass
class State:
    params: dict[str, Any]
    optimizer_state: optax.OptState
    updates: int
    normalizer: jax.Array  # The running mean of the observations.
    key: jax.Array
    environment: np.random.Generator | None
    rollout: jax.Array  # The last observations, which the next step replaces.


def make_state(seed: int = 0) -> State:
    key, policy_key, value_key = jax.random.split(jax.random.key(seed), 3)
    rollout = jnp.zeros((BATCH, ACTIONS))
    params = {"policy": POLICY.init(policy_key, rollout), "value": VALUE.init(value_key, rollout)}
    environment = np.random.default_rng(seed)
    return State(params, TX.init(params), 0, jnp.zeros(ACTIONS), key, environment, rollout)


@jax.jit
def update(state: State, observations: jax.Array) -> tuple[State, jax.Array]:
    normalizer = 0.9 * state.normalizer + 0.1 * observations.mean(0)
    key, action_key = jax.random.split(state.key)
    x = observations - normalizer
    actions = jax.random.categorical(action_key, POLICY.apply(state.params["policy"], x))
    rewards = (actions == observations.argmax(-1)).astype(jnp.float32)

    def log_probability(params: Any) -> jax.Array:
        return jax.nn.log_softmax(POLICY.apply(params["policy"], x))[jnp.arange(BATCH), actions]

    def loss_of(params: Any) -> jax.Array:
        error = rewards - VALUE.apply(params["value"], x)[:, 0]
        advantage = jax.lax.stop_gradient(error)
        ratio = jnp.exp(log_probability(params) - log_probability(state.params))
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        return jnp.mean(error**2 - gain)

    params, optimizer_state = state.params, state.optimizer_state
    for _ in range(EPOCHS):
        changes, optimizer_state = TX.update(jax.grad(loss_of)(params), optimizer_state)
        params = optax.apply_updates(params, changes)
    new = State(params, optimizer_state, state.updates + 1, normalizer, key, None, observations)
    return new, rewards.mean()


def train_step(state: State) -> tuple[State, jax.Array]:
    assert state.environment is not None
    observations = state.environment.normal(1.0, size=(BATCH, ACTIONS)).astype(np.float32)
    new, reward = update(state.replace(environment=None), observations)  # `jit` takes only arrays.
    return new.replace(environment=state.environment), reward


def train(directory: str, steps: int, every: int) -> None:
    with ppo.open_manager(directory, make_state, config=CONFIG, every=every, keep=3) as manager:
        restored = manager.restore_or_init()
        state = restored.state
        print(f"Starting at step {restored.number}", flush=True)
        for step in manager.until(steps):
            state, reward = train_step(state)
            if manager.save(state):
                print(f"Step {step}: reward {reward:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=5)
    train(**vars(parser.parse_args()))
