"""The replicas of a mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh


class Replica(NamedTuple):
    """One index of the mesh's first axis."""

    mesh: Mesh
    number: int
    home: Mesh | None = None  # The job's own mesh, if `mesh` has its devices in another order.

    @property
    def hosts(self) -> frozenset[int]:
        return frozenset(device.process_index for device in self.mesh.devices[self.number].flat)


def replicas(mesh: Mesh) -> list[Replica]:
    """As Orbax counts them: a mesh with one axis is one replica."""
    if mesh.devices.ndim == 1:
        mesh = Mesh(mesh.devices[None], ("replica of " + str(mesh.axis_names[0]), *mesh.axis_names))
    return [Replica(mesh, number) for number in range(len(mesh.devices))]


def as_written(present: list[Replica], positions: Sequence[list[int] | None]) -> list[Replica]:
    """Returns the replicas of a mesh in which each host lies where its disk was written from.

    Process indices may change between two starts. `positions` has, for each host, the places in
    the flattened mesh that its disk holds the shards of, or None if that is not known.
    """
    home = present[0].mesh
    devices = list(home.devices.flat)
    by_host: dict[int, list[Any]] = {}
    for device in devices:
        by_host.setdefault(device.process_index, []).append(device)
    moved: dict[int, Any] = {}
    for host, places in enumerate(positions):
        if places is not None and len(places) == len(by_host.get(host, ())):
            moved.update(zip(places, by_host.get(host, ()), strict=True))
    placed = set(moved.values())
    others = (device for device in devices if device not in placed)
    order = [moved.get(place) or next(others, None) for place in range(len(devices))]
    if order == devices or set(order) != set(devices):
        return present
    mesh = Mesh(np.array(order).reshape(home.devices.shape), home.axis_names)
    return [Replica(mesh, replica.number, home) for replica in present]
