"""The compiler, which turns schema files into generated modules. Never imports JAX."""
