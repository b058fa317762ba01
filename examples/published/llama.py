"""Llama at the size of HuggingFaceTB/SmolLM2-135M-Instruct, with its layers stacked and scanned.

The published model rotates feature i of a head with feature i + half. This one rotates neighbours,
so the mapping has to permute the rows of the query and the key.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx

SOURCE = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 49152
    width: int = 576
    hidden: int = 1536
    heads: int = 9
    kv_heads: int = 3
    head_size: int = 64
    depth: int = 30
    rotary_base: float = 100_000.0
    dtype: str = "bfloat16"


def rotate(x: jax.Array, base: float) -> jax.Array:
    """Rotary positions for (batch, length, heads, features), on interleaved pairs."""
    length, features = x.shape[1], x.shape[-1]
    angles = jnp.arange(length)[:, None, None] * base ** (-jnp.arange(0, features, 2) / features)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    even, odd = x[..., 0::2], x[..., 1::2]
    pairs = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1)
    return pairs.reshape(x.shape).astype(x.dtype)


def make_norm(config: Config, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(config.width, epsilon=1e-5, param_dtype=config.dtype, rngs=rngs)


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        linear = functools.partial(
            nnx.LinearGeneral, use_bias=False, param_dtype=config.dtype, rngs=rngs
        )
        self.rotary_base = config.rotary_base
        self.query = linear(config.width, (config.heads, config.head_size))
        self.key = linear(config.width, (config.kv_heads, config.head_size))
        self.value = linear(config.width, (config.kv_heads, config.head_size))
        self.out = linear((config.heads, config.head_size), config.width, axis=(-2, -1))

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k = rotate(self.query(x), self.rotary_base), rotate(self.key(x), self.rotary_base)
        return self.out(jax.nn.dot_product_attention(q, k, self.value(x), is_causal=True))


class Mlp(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, use_bias=False, param_dtype=config.dtype, rngs=rngs)
        self.gate = linear(config.width, config.hidden)
        self.up = linear(config.width, config.hidden)
        self.down = linear(config.hidden, config.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.silu(self.gate(x)) * self.up(x))


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attn_norm = make_norm(config, rngs)
        self.attn = Attention(config, rngs)
        self.mlp_norm = make_norm(config, rngs)
        self.mlp = Mlp(config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocabulary, config.width, param_dtype=config.dtype, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.depth)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.norm = make_norm(config, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """From tokens of shape (batch, length) to logits. The head is tied to the embedding."""

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def through(x: jax.Array, block: Block) -> jax.Array:
            return block(x)

        return self.embed.attend(self.norm(through(self.embed(tokens), self.blocks)))


def make_state(dtype: str = "bfloat16") -> dict[str, Llama]:
    return {"model": Llama(Config(dtype=dtype), nnx.Rngs(0))}
