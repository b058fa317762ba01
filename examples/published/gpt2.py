"""GPT-2 at the size of distilbert/distilgpt2, with optional LoRA adapters in its attention.

The published model fuses query, key and value into one matrix. This one keeps them apart.
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

SOURCE = "hf://distilbert/distilgpt2"


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int = 50257
    length: int = 1024
    width: int = 768
    heads: int = 12
    depth: int = 6
    lora_rank: int = 0  # No adapters.


class Attention(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def projection() -> nnx.Linear:
            width, rank = config.width, config.lora_rank
            if rank:
                return nnx.LoRALinear(width, width, lora_rank=rank, rngs=rngs)
            return nnx.Linear(width, width, rngs=rngs)

        self.heads = config.heads
        self.query = projection()
        self.key = projection()
        self.value = projection()
        self.out = projection()

    def __call__(self, x: jax.Array) -> jax.Array:
        by_head = (*x.shape[:-1], self.heads, -1)
        q, k, v = (project(x).reshape(by_head) for project in (self.query, self.key, self.value))
        return self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.attn_norm = nnx.LayerNorm(config.width, epsilon=1e-5, rngs=rngs)
        self.attn = Attention(config, rngs)
        self.mlp_norm = nnx.LayerNorm(config.width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(config.width, 4 * config.width, rngs=rngs)
        self.down = nnx.Linear(4 * config.width, config.width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.attn_norm(x))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x)), approximate=True))


class Gpt2(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config.vocabulary, config.width, rngs=rngs)
        self.positions = nnx.Embed(config.length, config.width, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.depth)])
        self.norm = nnx.LayerNorm(config.width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """From tokens of shape (batch, length) to logits. The head is tied to the embedding."""
        x = self.embed(tokens) + self.positions(jnp.arange(tokens.shape[-1]))
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x))


def make_state() -> dict[str, Gpt2]:
    return {"model": Gpt2(Config(), nnx.Rngs(0))}
