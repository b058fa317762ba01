"""Imports and exports published weights, such as safetensors files and PEFT adapters."""
