"""The kinds of container that a state is made of. `base` says what a kind is."""
