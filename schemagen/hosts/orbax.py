"""The runtime's one import of Orbax, which only several hosts or a local tier need."""

from typing import Any

import jax

from schemagen.interpreter import without_root_handler

with without_root_handler():
    import orbax.checkpoint as ocp

_multihost = ocp.multihost  # Importing the subpackage of that name would rebind the attribute.


def distributed_client() -> Any:
    """Returns the client of the key-value store of `jax.distributed`."""
    return _multihost.get_jax_distributed_client()


def device_ids() -> list[list[int]]:
    """Returns the ids of each host's devices. All hosts must call it."""
    if not jax.distributed.is_initialized():
        return [[device.id for device in jax.devices()]]
    with without_root_handler():
        _multihost.initialize_distributed_to_device_ids()
    ids: list[list[int]] = _multihost.distributed_to_device_ids()
    return ids
