"""The replicas of a mesh."""

from typing import NamedTuple

from jax.sharding import Mesh


class Replica(NamedTuple):
    """One index of the mesh's first axis."""

    mesh: Mesh
    number: int

    @property
    def hosts(self) -> frozenset[int]:
        return frozenset(device.process_index for device in self.mesh.devices[self.number].flat)


def replicas(mesh: Mesh) -> list[Replica]:
    """As Orbax counts them: a mesh with one axis is one replica."""
    if mesh.devices.ndim == 1:
        mesh = Mesh(mesh.devices[None], ("replica of " + str(mesh.axis_names[0]), *mesh.axis_names))
    return [Replica(mesh, number) for number in range(len(mesh.devices))]
