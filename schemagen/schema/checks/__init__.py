"""The checks of `schemagen lint` and `schemagen breaking`, and their reports. Never imports JAX."""
