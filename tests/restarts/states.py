"""Ordinary states of five kinds, each with the function that trains it for one step.

`CODE` stands for the edits that a user makes between two starts.
"""

import time
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

CODE = types.SimpleNamespace(seed=0, width=4, optimizer="adam", class_name="Net")


def tx():
    return getattr(optax, CODE.optimizer)(optax.linear_schedule(0.1, 0.01, 9))


def batch(step):
    return jnp.asarray(np.random.default_rng(step).standard_normal((8, 3), np.float32))


def nnx_state():
    from flax import nnx

    def build(self, rngs):
        self.linear = nnx.Linear(3, CODE.width, rngs=rngs)
        self.norm = nnx.BatchNorm(CODE.width, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.beta, self.built_at = 1.0, time.time()

    model = type(CODE.class_name, (nnx.Module,), {"__init__": build})(nnx.Rngs(CODE.seed))
    return {"model": model, "optimizer": nnx.Optimizer(model, tx(), wrt=nnx.Param)}


def nnx_step(state, step):
    from flax import nnx

    def loss(model):
        return model.beta * jnp.mean(model.dropout(model.norm(model.linear(batch(step)))) ** 3)

    state["optimizer"].update(state["model"], nnx.grad(loss)(state["model"]))
    state["model"].beta *= 0.9
    return state


def linen_state():
    from flax import linen
    from flax.training import train_state

    class State(train_state.TrainState):
        batch_stats: Any

    net = linen.Sequential([linen.Dense(CODE.width), linen.BatchNorm(use_running_average=False)])
    return State.create(
        apply_fn=net.apply, tx=tx(), **net.init(jax.random.key(CODE.seed), batch(0))
    )


def linen_step(state, step):
    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        out, updated = state.apply_fn(variables, batch(step), mutable=["batch_stats"])
        return jnp.mean(out**3), updated

    grads, updated = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **updated)


def equinox_state():
    import equinox as eqx

    def build():
        linear = eqx.nn.Linear(3, CODE.width, key=jax.random.key(CODE.seed))
        norm = eqx.nn.BatchNorm(CODE.width, "batch", mode="batch")
        return eqx.nn.Sequential([linear, norm, eqx.nn.Dropout(0.2)])

    model, norms = eqx.nn.make_with_state(build)()
    opt_state = tx().init(eqx.filter(model, eqx.is_inexact_array))
    return {"model": model, "norms": norms, "opt_state": opt_state, "step": 0}


def equinox_step(state, step):
    import equinox as eqx

    def loss(model):
        def call(x, norms):
            return model(x, norms, key=jax.random.key(step))

        out, norms = jax.vmap(call, (0, None), (0, None), "batch")(batch(step), state["norms"])
        return jnp.mean(out**3), norms

    grads, norms = eqx.filter_grad(loss, has_aux=True)(state["model"])
    weights = eqx.filter(state["model"], eqx.is_inexact_array)
    updates, opt_state = tx().update(grads, state["opt_state"], weights)
    model = eqx.apply_updates(state["model"], updates)
    return {"model": model, "norms": norms, "opt_state": opt_state, "step": step}


def _keras_model():
    import keras

    keras.utils.set_random_seed(CODE.seed)
    layers = [keras.layers.Dense(CODE.width, name="dense"), keras.layers.BatchNormalization(name="norm")]  # fmt: skip
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    optimizer = keras.optimizers.Adam if CODE.optimizer == "adam" else keras.optimizers.Lion
    model.compile(optimizer(0.1, name="optimizer"), "mse")
    model.optimizer.build(model.trainable_variables)
    model.test_on_batch(np.zeros((8, 3)), np.zeros((8, CODE.width)))  # Which builds its metrics.
    return model


def keras_state():
    with jax.ensure_compile_time_eval():
        return _keras_model().get_state_tree()


def keras_step(state, step):
    model = _keras_model()
    model.set_state_tree(jax.tree.map(jnp.array, state))
    model.train_on_batch(batch(step), np.ones((8, CODE.width)))
    return model.get_state_tree()


class Agent(NamedTuple):
    params: Any
    opt_state: Any
    step: int
    normalizer: dict
    key: jax.Array
    environment: np.random.Generator
    replay: np.ndarray
    started_at: float


def rl_state():
    params = {"policy": jax.random.normal(jax.random.key(CODE.seed), (3, CODE.width))}
    normalizer = {"mean": jnp.zeros(3), "count": 1e-4}
    key, environment = jax.random.PRNGKey(CODE.seed), np.random.default_rng()
    replay = np.zeros((8, 3), np.float32)
    return Agent(params, tx().init(params), 0, normalizer, key, environment, replay, time.time())


def rl_step(state, step):
    seen = state.replay[step] = state.environment.standard_normal(3, np.float32)
    key, noise = jax.random.split(state.key)
    action = seen + jax.random.normal(noise, (3,))
    grads = jax.grad(lambda params: jnp.sum((action @ params["policy"]) ** 2))(state.params)
    updates, opt_state = tx().update(grads, state.opt_state, state.params)
    normalizer = {"mean": state.normalizer["mean"] + seen, "count": state.normalizer["count"] + 1}
    params = optax.apply_updates(state.params, updates)
    return Agent(params, opt_state, step, normalizer, key, *state[-3:])
