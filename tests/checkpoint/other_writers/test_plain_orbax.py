"""Orbax alone restores what schemagen writes. `make floors` runs this on the oldest Orbax too."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from schemagen.plan import dtypes
from tests.support.states import Bag, assert_same_arrays, tree_leaves

ON_DEVICE = [
    x
    for x in dtypes.BITS
    if x not in ("int64", "uint64", "float64", "complex128") and not x.startswith("float6_")
]


def make(seed, spec):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    sharding = spec if spec is None else NamedSharding(mesh, spec)
    pattern = np.random.default_rng(seed).integers(0, 2, (4, 6)).astype(np.float32)
    arrays = {
        f"a_{name}": (pattern + ("e8m0" in name)).astype(name) for name in ON_DEVICE
    }  # It has no 0.
    arrays["key"] = jax.random.split(jax.random.key(seed), (4, 6))
    placed = {name: nnx.Param(jax.device_put(x, sharding)) for name, x in arrays.items()}
    host = {
        "wide": nnx.Param(np.array([5_000_000_000 + seed])),
        "precise": nnx.Param(np.array([seed + 2.0**-40])),
    }
    return {"model": Bag(scalar=nnx.Param(jnp.float32(seed)), **placed, **host)}


@pytest.mark.parametrize(
    ("spec", "compress"),
    [(None, False), (P(), True), (P("a", "b"), False), (P(None, "a"), True)],
    ids=str,
)
def test_every_dtype_with_a_target_and_without(any_layout, tmp_path, spec, compress):
    any_layout.save(tmp_path, make(1, spec), step=1, compress=compress)
    expected = tree_leaves(any_layout.to_checkpoint(make(1, spec)))
    (item,) = (path for path in (tmp_path / "1").iterdir() if path.is_dir())
    for target in (any_layout.to_checkpoint(make(2, spec)), None):
        with ocp.StandardCheckpointer() as checkpointer:
            found = tree_leaves(checkpointer.restore(item, target))
        assert_same_arrays(found, expected)
        assert len(found) == len(ON_DEVICE) + 4
