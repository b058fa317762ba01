"""A small decoder-only transformer, with each kind of state that a resume can lose."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 128
    length: int = 16
    width: int = 32
    heads: int = 2
    depth: int = 2
    dropout: float = 0.1
    cache_length: int = 16


class TokenCount(nnx.Variable[jax.Array]):
    """Not trained, but it has to survive a resume."""


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width = config.width
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(config.heads, width, dropout_rate=0.0, rngs=rngs)
        self.attention.init_cache((1, config.cache_length, width))
        self.batch_norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, x: jax.Array, decode: bool) -> jax.Array:
        mask = None if decode else nnx.make_causal_mask(x[..., 0])
        x += self.attention(self.norm(x), mask=mask, decode=decode, deterministic=decode)
        hidden = nnx.gelu(self.up(self.batch_norm(x, use_running_average=decode)))
        return x + self.dropout(self.down(hidden), deterministic=decode)


class Head(nnx.Module):
    def __init__(self, table: nnx.Param[jax.Array]) -> None:
        self.table = table

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.table[...].T


class Transformer(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.layers = nnx.List([Block(config, rngs) for _ in range(config.depth)])
        self.head = Head(self.embed.embedding)  # Tied.
        self.tokens_seen = TokenCount(jnp.zeros((), jnp.int32))

    def __call__(self, tokens: jax.Array, decode: bool = False) -> jax.Array:
        """With `decode`, takes one token at a time and uses the KV cache."""
        if not decode:
            self.tokens_seen[...] += tokens.size
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, decode)
        return self.head(x)
