"""Exports a state or a checkpoint as safetensors: a whole model, or a PEFT adapter."""
