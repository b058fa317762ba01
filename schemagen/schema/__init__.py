"""The declaration of a state, its compiler, its locks and their checks. It imports no JAX."""
