"""Published weights: safetensors files on a disk, in a bucket or on the Hub."""

from schemagen.runtime.store.published.sources import Published, is_published, open_published

__all__ = ["Published", "is_published", "open_published"]
