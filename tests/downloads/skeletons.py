"""The layers of three published models, named as a user of Flax might name them."""

import jax.numpy as jnp
from flax import nnx


def attention(width, heads, rngs, use_bias=True):
    return nnx.MultiHeadAttention(heads, width, use_bias=use_bias, decode=False, rngs=rngs)


class Mlp(nnx.Module):
    def __init__(self, width, rngs, use_bias=True):
        self.up = nnx.Linear(width, 4 * width, use_bias=use_bias, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, use_bias=use_bias, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, width, heads, rngs, *, norm, cross=False, use_bias=True):
        self.attn_norm = norm(width, rngs=rngs)
        self.attn = attention(width, heads, rngs, use_bias)
        if cross:
            self.cross_norm = norm(width, rngs=rngs)
            self.cross_attn = attention(width, heads, rngs, use_bias)
        self.mlp_norm = norm(width, rngs=rngs)
        self.mlp = Mlp(width, rngs, use_bias)


class T5Stack(nnx.Module):
    def __init__(self, rngs, cross):
        self.rel_bias = nnx.Embed(32, 8, rngs=rngs)
        self.blocks = nnx.List(
            [Block(512, 8, rngs, norm=nnx.RMSNorm, cross=cross, use_bias=False) for _ in range(6)]
        )
        self.norm = nnx.RMSNorm(512, rngs=rngs)


class T5(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(32128, 512, rngs=rngs)
        self.encoder = T5Stack(rngs, cross=False)
        self.decoder = T5Stack(rngs, cross=True)


class WhisperStack(nnx.Module):
    def __init__(self, rngs, length, cross):
        self.positions = nnx.Param(jnp.zeros((length, 384)))
        self.blocks = nnx.List(
            [Block(384, 6, rngs, norm=nnx.LayerNorm, cross=cross) for _ in range(4)]
        )
        self.norm = nnx.LayerNorm(384, rngs=rngs)


class Whisper(nnx.Module):
    def __init__(self, rngs):
        self.encoder = WhisperStack(rngs, 1500, cross=False)
        self.encoder.conv1 = nnx.Conv(80, 384, (3,), rngs=rngs)
        self.encoder.conv2 = nnx.Conv(384, 384, (3,), 2, rngs=rngs)
        self.decoder = WhisperStack(rngs, 448, cross=True)
        self.decoder.embed = nnx.Embed(51865, 384, rngs=rngs)


class DinoBlock(Block):
    def __init__(self, rngs):
        super().__init__(384, 6, rngs, norm=nnx.LayerNorm)
        self.attn_scale = nnx.Param(jnp.ones(384))
        self.mlp_scale = nnx.Param(jnp.ones(384))


class Dino(nnx.Module):
    def __init__(self, rngs):
        self.patches = nnx.Conv(3, 384, (14, 14), 14, rngs=rngs)
        self.cls = nnx.Param(jnp.zeros(384))
        self.mask = nnx.Param(jnp.zeros(384))
        self.positions = nnx.Param(jnp.zeros((1370, 384)))
        self.blocks = nnx.List([DinoBlock(rngs) for _ in range(12)])
        self.norm = nnx.LayerNorm(384, rngs=rngs)


def t5():
    return {"model": T5(nnx.Rngs(0))}


def whisper():
    return {"model": Whisper(nnx.Rngs(0))}


def dino():
    return {"model": Dino(nnx.Rngs(0))}
