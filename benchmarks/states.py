"""The states that are measured. Each factory takes a seed."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.sizes import sized

State = dict[str, Any]


def arrays(count: int, shape: tuple[int, ...], adam: bool = False) -> Callable[[int], State]:
    def make(seed: int = 0) -> State:
        rngs = nnx.Rngs(seed)
        model = nnx.List(
            [nnx.Param(rngs.normal(sized(shape, (8, 8)))) for _ in range(sized(count, 2))]
        )
        return _with_adam(model) if adam else {"model": model}

    return make


def transformer(seed: int = 0) -> State:
    """bfloat16 weights with float32 norms and first moments; no two layers have the same width."""
    rngs, width, options = nnx.Rngs(seed), sized(512, 8), {"param_dtype": jnp.bfloat16}
    layers = [
        nnx.Dict(
            norm=nnx.LayerNorm(width, rngs=rngs),
            attention=nnx.MultiHeadAttention(8, width, 256 + 32 * i, rngs=rngs, **options),
            up=nnx.Linear(width, 1024 + 128 * i, rngs=rngs, **options),
            down=nnx.Linear(1024 + 128 * i, width, rngs=rngs, **options),
            dropout=nnx.Dropout(0.1, rngs=rngs),
        )
        for i in range(sized(12, 1))
    ]
    embed = nnx.Embed(sized(32_000, 8), width, rngs=rngs, **options)
    return _with_adam(nnx.Dict(embed=embed, layers=nnx.List(layers)))


def _with_adam(model: nnx.Module) -> State:
    tx = optax.adam(1e-3, mu_dtype=jnp.float32)
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}


STATES: dict[str, Callable[[int], State]] = {
    "1 GB, 60 leaves": arrays(60, (2048, 2048)),
    "100 MB, 60 leaves": arrays(60, (2048, 205)),
    "1,000 small leaves": arrays(1_000, (32, 32)),
    "10,000 small leaves": arrays(10_000, (32, 32)),
    "Adam, 1 GB": arrays(20, (2048, 2048), adam=True),
    "transformer": transformer,
}
