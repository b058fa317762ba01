"""The rules of `lint` and `breaking`, and their reports. Never imports JAX."""
