"""Which stored leaf becomes which wanted one: paths, routing, edits, the planner, advice."""
