"""Makes a step of other steps, without a schema or a model: copies and averages."""
