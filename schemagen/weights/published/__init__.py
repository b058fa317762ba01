"""Reads published weights: safetensors files on a disk, in a bucket or on the Hub."""

from schemagen.weights.published.quantization import find_quantized, logical_tensors
from schemagen.weights.published.sources import (
    Published,
    is_published,
    open_published,
    private_files,
)

__all__ = [
    "Published",
    "find_quantized",
    "is_published",
    "logical_tensors",
    "open_published",
    "private_files",
]
