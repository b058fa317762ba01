"""Writes safetensors. An import is a restore, from one more reader."""
