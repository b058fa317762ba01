"""From schema files to generated modules: load, lower, emit. Never imports JAX."""
