"""A resumed leaf lies where the factory would have put it."""

import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding

from schemagen.arrays import placement
from schemagen.state import jaxprs
from tests.support.project import generate
from tests.support.states import Bag, assert_same_arrays, tree_leaves

pytestmark = pytest.mark.four_devices

FIELDS = 'params: Params = Params(under="params")\nmoments: OptState = OptState(under="moments")'


def mesh():
    return Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y"))


def on(*spec, **options):
    return NamedSharding(mesh(), jax.P(*spec), **options)


WAYS = {
    "device_put": lambda w: jax.device_put(w, on("x")),
    "pinned": lambda w: jax.device_put(w, on("y", memory_kind="pinned_host")),
    "memory space": lambda w: jax.device_put(jax.device_put(w, on("x")), jax.memory.Space.Host),
    "out_shardings": lambda w: jax.jit(jnp.sin, out_shardings=on("x", "y"))(w),
    "in_shardings": lambda w: jax.jit(jnp.sin, in_shardings=on("x"))(w),
    "constraint": lambda w: jax.lax.with_sharding_constraint(w, on(None, "y")),
    "constraint in jit": jax.jit(lambda w: jax.lax.with_sharding_constraint(w, on("y")) * 2),
    "propagated": lambda w: jax.device_put(w, on("x")).T.astype(jnp.bfloat16),
    "one device": lambda w: jax.device_put(w, jax.devices()[2]),
    "format": lambda w: jax.device_put(w, Format(Layout((1, 0)), on("x"))),
}


def assert_placed_alike(actual, expected):
    for path, array in tree_leaves(expected).items():
        other = tree_leaves(actual)[path]
        if array.committed:
            assert other.sharding.is_equivalent_to(array.sharding, array.ndim), path
            assert other.sharding.memory_kind == array.sharding.memory_kind, path
            assert other.format.layout == array.format.layout, path


@pytest.mark.parametrize("way", WAYS)
def test_however_the_factory_declares_it(tmp_path, way):
    def make(seed=9):
        params = {"w": WAYS[way](jax.random.normal(jax.random.key(seed), (4, 4))), "b": jnp.ones(4)}
        return {"params": params, "moments": optax.adam(0.1).init(params)}

    job = generate(FIELDS)
    job.save(tmp_path, state := make(1), step=1)
    assert state["params"]["w"].committed
    for target, options in ((make, {}), (make(), {}), (make, {"only": ["params"]})):
        restored = job.restore(tmp_path, target, **options).state
        assert_same_arrays(tree_leaves(restored), tree_leaves(state))
        assert_placed_alike(restored, state)
    if way != "one device":
        assert_placed_alike(job.restore(tmp_path, make, mesh=mesh()).state, state)


def test_logical_axis_rules_that_the_factory_sets(module, tmp_path):
    def make(seed=9):
        with nnx.logical_axis_rules([("rows", "y")]):
            return {
                "model": Bag(w=nnx.Param(jnp.full((4, 4), seed + 0.0), out_sharding=("rows", None)))
            }

    with jax.set_mesh(mesh()):
        module.save(tmp_path, state := make(1), step=1)
    assert_placed_alike(module.restore(tmp_path, make, mesh=mesh()).state, state)


def test_hijax_variables(module, tmp_path):
    def make(seed=9):
        with nnx.var_defaults(hijax=True):
            return {"model": Bag(w=nnx.Param(jnp.full(2, seed)))}

    module.save(tmp_path, make(1), step=1)
    with pytest.warns(match="cannot be traced"):
        states = [module.restore(tmp_path, target).state for target in (make, make())]
    for state in states:
        assert type(state["model"].w) is type(make()["model"].w)
        assert state["model"].w[...].tolist() == [1, 1]


def test_a_mesh_overrules_the_devices_that_the_factory_names(tmp_path):
    def make(seed=9):
        return {"w": jax.device_put(jnp.full(4, seed), jax.devices()[0]) * 2}

    (job := generate("all: Aux = Aux()")).save(tmp_path, make(1), step=1)
    restored = job.restore(tmp_path, make, mesh=mesh()).state["w"]
    assert (restored.tolist(), restored.sharding) == ([2] * 4, on())


def fullest_device(shape):
    """Returns the most bytes that one device holds in arrays of this shape."""
    buffers = collections.defaultdict(dict)
    for array in jax.live_arrays():
        for shard in array.addressable_shards if array.shape == shape else ():
            buffers[shard.device][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return max((sum(each.values()) for each in buffers.values()), default=0)


OPTIMIZERS = {
    "adam": optax.adam(0.1).init,
    "adagrad": optax.adagrad(0.1).init,
    "cast": lambda params: jax.tree.map(lambda x: jnp.ones_like(x).astype("bfloat16") / 3, params),
    "nnx": lambda params: nnx.as_pure(
        nnx.Optimizer(
            nnx.List([nnx.Param(x, out_sharding=("x", "y")) for x in params]),
            optax.adam(0.1),
            wrt=nnx.Param,
        ).opt_state
    ),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_warm_start_makes_no_moment_whole(tmp_path, monkeypatch, optimizer):
    shape, peaks = (46, 62), []  # No other test has arrays of this shape.

    def make(seed=9):
        draw = jax.jit(lambda key: jax.random.normal(key, shape), out_shardings=on("x", "y"))
        params = [draw(key) for key in jax.random.split(jax.random.key(seed), 4)]
        return {"params": params, "moments": OPTIMIZERS[optimizer](params)}

    def watched(function):
        def call(*arguments):
            result = function(*arguments)
            peaks.append(fullest_device(shape))
            return result

        return call

    job = generate(FIELDS)
    with jax.set_mesh(mesh() if optimizer == "nnx" else None):
        job.save(tmp_path / "base", state := make(1), step=1)
        gc.collect()
        own = fullest_device(shape)
        monkeypatch.setattr(jaxprs, "evaluate_equation", watched(jaxprs.evaluate_equation))
        monkeypatch.setattr(placement, "place", watched(placement.place))
        with job.open_manager(tmp_path / "run", make) as manager:
            started = manager.restore_or_init(init_from=tmp_path / "base").state
    assert own <= max(peaks) - own <= 1.2 * own
    assert_same_arrays(tree_leaves(started), tree_leaves(state))
    assert_placed_alike(started, state)


def shared_fill():
    ones = jnp.full(1000, 0.1, jnp.float32)
    return jax.device_put(ones, on("x")), ones.sum()


FILLS = {
    "weak": lambda: jax.device_put(jnp.full(8, 2.0), on("x")),
    "scanned": lambda: jax.device_put(jnp.cumsum(jnp.full(1000, 0.1, jnp.float32)), on("x")),
    "shared": shared_fill,
    "on one device": lambda: jax.device_put(jnp.ones(8) * 0.1, jax.devices()[1]),
    "into jit": lambda: jax.jit(jnp.cos, in_shardings=on(), out_shardings=on("x"))(jnp.zeros(8)),
}


@pytest.mark.parametrize("fill", FILLS)
def test_an_array_that_is_made_from_a_constant_is_as_the_factory_makes_it(tmp_path, fill):
    def make():
        return {"params": jnp.arange(4.0), "moments": FILLS[fill]()}

    job = generate(FIELDS)
    job.save(tmp_path, state := make(), step=1)
    restored = job.restore(tmp_path, make, only=["params"], mesh=mesh()).state
    assert_same_arrays(tree_leaves(restored), tree_leaves(state))
    assert [x.weak_type for x in jax.tree.leaves(restored)] == [
        x.weak_type for x in jax.tree.leaves(state)
    ]


def test_the_moments_of_weights_that_the_factory_is_given_stay_sharded(tmp_path):
    params = {"w": jax.device_put(jnp.arange(16.0).reshape(4, 4), on("x"))}

    def make():
        return {"params": params, "moments": optax.adam(0.1).init(params)}

    job = generate(FIELDS)
    job.save(tmp_path, state := make(), step=1)
    for options in ({}, {"mesh": mesh()}, {"only": ["params"]}):
        assert_placed_alike(job.restore(tmp_path, make, **options).state, state)
