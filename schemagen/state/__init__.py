"""The user's live objects: flattening a state, tracing its factory, its extras and its config."""
