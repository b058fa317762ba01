"""Tells whether an array has changed, without moving it off its device."""

import jax
import jax.numpy as jnp

from schemagen.core import dtypes


@jax.jit
def fingerprint(shard: jax.Array) -> jax.Array:
    """32 bits, which any change to one element changes, and any other change all but surely."""
    words = _words(shard).ravel()
    mixed = words + jax.lax.iota(jnp.uint32, words.size) * jnp.uint32(0x9E3779B1)
    # MurmurHash3's last step. In a plain sum, two flipped signs would cancel.
    mixed = (mixed ^ (mixed >> 16)) * jnp.uint32(0x85EBCA6B)
    mixed = (mixed ^ (mixed >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)


def _words(shard: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(shard):
        return _words(jnp.stack([shard.real, shard.imag]))
    bits = dtypes.BITS[str(shard.dtype)]
    if bits < 8 or shard.dtype == jnp.bool_:
        return _words(shard.astype(jnp.float32))
    return jax.lax.bitcast_convert_type(shard, f"uint{min(bits, 32)}").astype(jnp.uint32)
