"""The kinds of container that a state is made of: NNX's graphs, and any pytree."""
