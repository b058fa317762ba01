"""When to save and what to keep, preemption, and the tiers."""
