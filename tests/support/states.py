"""Small states to train, and their comparison by value."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

ADAMW = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0.01, 9))
)


class Counter(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self, rngs, width=8):
        self.stem = nnx.Linear(4, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in range(2)])
        self.seen = Counter(jnp.zeros((), jnp.int32))
        self.cache = nnx.Cache(jnp.full((width,), 7.0))

    def __call__(self, x):
        x = self.drop(self.norm(self.stem(x)))
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        self.seen[...] += x.shape[0]
        self.cache[...] = x.mean(0)
        return x


class Bag(nnx.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def with_optimizer(model, tx=ADAMW, wrt=nnx.Param):
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=wrt)}


def make_state(seed=0, width=8, tx=ADAMW):
    return with_optimizer(Net(nnx.Rngs(seed), width), tx)


def other_seed():
    return make_state(99)


def batch(step):
    return np.random.default_rng(step).standard_normal((8, 4), np.float32)


@nnx.jit
def _update(state, x):
    trained = nnx.DiffState(0, state["optimizer"].wrt)
    loss_of = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 0.5) ** 2), argnums=trained)
    loss, grads = loss_of(state["model"])
    state["optimizer"].update(state["model"], grads)
    return loss


def train_step(state, step):
    return _update(state, batch(step))


def train(state, start, stop):
    for step in range(start, stop):
        train_step(state, step)
    return state


@functools.cache
def _trained(steps):
    return train(make_state(), 0, steps)


def trained(steps=3):
    return nnx.clone(_trained(steps))


def nudge(state, steps=2):
    """Updates with made-up gradients, for a model that cannot be called."""
    model, optimizer = state["model"], state["optimizer"]
    for step in range(steps):
        grads = jax.tree.map(lambda p, s=step: jnp.cos(p + s), nnx.state(model, optimizer.wrt))
        optimizer.update(model, grads)
    return state


def to_numpy(value):
    is_key = hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


def _name(key):
    return str(next(getattr(key, a) for a in ("key", "idx", "name") if hasattr(key, a)))


def tree_leaves(tree):
    return {"/".join(map(_name, keys)): x for keys, x in jax.tree.leaves_with_path(tree)}


def leaves(state):
    """By path. Shares no code with schemagen's own flattening."""
    state = state if isinstance(state, nnx.State) else nnx.state(state)
    return tree_leaves(nnx.to_pure_dict(state))


def bits(arrays, without=()):
    found = {}
    for path, value in arrays.items():
        if not any(path == prefix or path.startswith(f"{prefix}/") for prefix in without):
            array = to_numpy(value)
            data = array.astype(np.float32) if array.itemsize == 1 else array
            found[path] = (str(getattr(value, "dtype", type(value))), array.shape, data.tobytes())
    return found


def assert_same(actual, expected, without=("model/cache",)):
    assert_same_arrays(leaves(actual), leaves(expected), without)


def with_streams_of(other, state):
    """What a warm start from `state` gives: the random streams stay the new run's."""
    nnx.update(state["model"], nnx.state(other["model"], nnx.RngState))
    return state


def assert_same_arrays(actual, expected, without=()):
    actual, expected = bits(actual, without), bits(expected, without)
    assert expected, "nothing to compare"
    assert [path for path in actual | expected if actual.get(path) != expected.get(path)] == []


def files(root):
    """Every file and folder below `root`, with a hash of its bytes."""
    return {
        str(path.relative_to(root)): path.is_file()
        and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in root.rglob("*")
    }
