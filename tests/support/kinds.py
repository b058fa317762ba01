"""States that are not a dict of NNX modules, each with real training and its schema.

Each has a `teacher` to freeze and a `scratch` to leave out. Its last layer is called `last`.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct
from flax.training.train_state import TrainState

from tests.support.states import Bag, batch, tree_leaves

TX = optax.chain(optax.clip(1.0), optax.adam(0.1))
TEACHER = np.linspace(0, 1, 2, dtype=np.float32)


def descend(loss, params, opt_state):
    updates, opt_state = TX.update(eqx.filter_grad(loss)(params), opt_state)
    return eqx.apply_updates(params, updates), opt_state


class Dense(nn.Module):
    last: str

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name=self.last)(jnp.tanh(nn.Dense(3, name="stem")(x)))


class Linen(TrainState):
    key: jax.Array
    teacher: jax.Array
    scratch: jax.Array


@functools.cache
def _apply(last):
    return Dense(last).apply


def linen(seed=0, last="head"):
    key = jax.random.key(seed)
    params = Dense(last).init(key, batch(0))
    fields = {"key": key, "teacher": jnp.asarray(TEACHER), "scratch": jnp.zeros(2)}
    return Linen.create(apply_fn=_apply(last), params=params, tx=TX, **fields)


@jax.jit
def linen_step(state, x):
    key, noise = jax.random.split(state.key)
    x += jax.random.normal(noise, x.shape)
    grads = jax.grad(lambda p: jnp.mean((state.apply_fn(p, x) - state.teacher) ** 2))(state.params)
    return state.apply_gradients(grads=grads, key=key, scratch=x[0, :2])


@struct.dataclass
class Functional:
    graphdef: nnx.GraphDef
    weights: nnx.State
    ema: nnx.State
    moments: Any
    count: int
    teacher: jax.Array
    scratch: jax.Array
    last: str = struct.field(pytree_node=False)


def functional(seed=0, last="head"):
    rngs = nnx.Rngs(seed)
    model = Bag(stem=nnx.Linear(4, 3, rngs=rngs), **{last: nnx.Linear(3, 2, rngs=rngs)})
    graphdef, weights = nnx.split(model)
    rest = (TX.init(weights), 0, jnp.asarray(TEACHER), jnp.zeros(2), last)
    return Functional(graphdef, weights, weights, *rest)


@jax.jit
def functional_step(state, x):
    def loss(weights):
        model = nnx.merge(state.graphdef, weights)
        return jnp.mean((getattr(model, state.last)(model.stem(x)) - state.teacher) ** 2)

    weights, moments = descend(loss, state.weights, state.moments)
    ema = optax.incremental_update(weights, state.ema, 0.1)
    return state.replace(
        weights=weights, ema=ema, moments=moments, count=state.count + 1, scratch=x[0, :2]
    )


class Haiku(NamedTuple):
    params: dict
    opt_state: Any
    step: jax.Array
    teacher: jax.Array
    scratch: jax.Array


def haiku(seed=0, last="head"):
    keys = jax.random.split(jax.random.key(seed))
    params = {
        f"mlp/~/{name}": {"w": jax.random.normal(key, shape), "b": jnp.zeros(shape[1])}
        for name, shape, key in zip(("_stem", last), ((4, 3), (3, 2)), keys, strict=True)
    }
    return Haiku(
        params, TX.init(params), jnp.zeros((), jnp.int32), jnp.asarray(TEACHER), jnp.zeros(2)
    )


@jax.jit
def haiku_step(state, x):
    def loss(params):
        y = functools.reduce(
            lambda y, layer: jnp.tanh(y @ layer["w"] + layer["b"]), params.values(), x
        )
        return jnp.mean((y - state.teacher) ** 2)

    return Haiku(
        *descend(loss, state.params, state.opt_state), state.step + 1, state.teacher, x[0, :2]
    )


class Layers(eqx.Module):
    layers: dict
    drop: eqx.nn.Dropout
    activation: Any

    def __call__(self, x, key):
        stem, last = self.layers.values()
        return last(self.drop(self.activation(stem(x)), key=key))


class Equinox(eqx.Module):
    model: Layers
    optimizer: Any
    count: jax.Array
    teacher: jax.Array
    scratch: jax.Array

    def __call__(self, x):
        return self.model(x, jax.random.key(self.count))


def equinox(seed=0, last="head"):
    a, b = jax.random.split(jax.random.key(seed))
    layers = {"_stem": eqx.nn.Linear(4, 3, key=a), last: eqx.nn.Linear(3, 2, key=b)}
    model = Layers(layers, eqx.nn.Dropout(0.25), jax.nn.relu)
    moments = TX.init(eqx.filter(model, eqx.is_array))
    return Equinox(model, moments, jnp.zeros((), jnp.int32), jnp.asarray(TEACHER), jnp.zeros(2))


@eqx.filter_jit
def equinox_step(state, x):
    def loss(model):
        y = jax.vmap(model, (0, None))(x, jax.random.key(state.count))
        return jnp.mean((y - state.teacher) ** 2)

    return Equinox(
        *descend(loss, state.model, state.optimizer), state.count + 1, state.teacher, x[0, :2]
    )


class Kind(NamedTuple):
    make: Any
    update: Any
    fields: str
    layers: list  # The paths of the last layer, with `{}` for its name.

    @property
    def factory(self):
        return f"{__name__}:{self.make.__name__}"

    def train_step(self, state, step):
        return self.update(state, batch(step))

    def trained(self, steps=3):
        return functools.reduce(self.train_step, range(steps), self.make(0))

    def other(self):
        return self.make(9)


def _fields(params, opt_state, step, more=""):
    return f"""
params: Params = Params({params})
opt_state: OptState = OptState(under="{opt_state}")
step: Step = Step(under="{step}")
teacher: Frozen = Frozen(under="teacher")
scratch: Ephemeral = Ephemeral(under="scratch")
{more}
"""


KINDS = {
    "linen": Kind(linen, linen_step, _fields('under="params"', "opt_state", "step", 'key: Aux = Aux(under="key")'), ["params/params/{}"]),
    "functional": Kind(functional, functional_step, _fields('"nnx.Param", under="weights"', "moments", "count", 'ema: Aux = Aux(under="ema")'), ["weights/{}", "ema/{}"]),
    "haiku": Kind(haiku, haiku_step, _fields('under="params"', "opt_state", "step"), ["params/mlp%2F~%2F{}"]),
    "equinox": Kind(equinox, equinox_step, _fields('under="model"', "optimizer", "count"), ["model/layers/{}"]),
}  # fmt: skip


def arrays(state):
    """Every leaf but functions, by its JAX key path."""
    return {path: leaf for path, leaf in tree_leaves(state).items() if not callable(leaf)}
