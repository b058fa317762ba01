"""What schemagen writes for Orbax without importing it is what Orbax writes."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

from schemagen.checkpoint import orbax_files


def test_the_handlers_have_orbaxs_names():
    assert ocp.PyTreeCheckpointHandler.typestr() == orbax_files.TREE_HANDLER
    assert ocp.JsonCheckpointHandler.typestr() == orbax_files.JSON_HANDLER


def test_a_single_device_is_spelled_as_orbax_spells_it():
    sharding = jax.numpy.ones(3).sharding
    theirs = ocp.metadata.SingleDeviceShardingMetadata.from_jax_sharding(sharding)
    assert orbax_files.describe_sharding(sharding) == theirs.to_serialized_string()


@pytest.mark.four_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [(), ("a", None), (None, ("b", "a"))])
def test_a_mesh_is_spelled_as_orbax_spells_it(kind, spec):
    mesh = Mesh(np.reshape(jax.devices()[::-1], (2, 2)), ("a", "b"), axis_types=(kind, kind))
    sharding = NamedSharding(mesh, jax.P(*spec))
    theirs = ocp.metadata.NamedShardingMetadata.from_jax_sharding(sharding)
    assert orbax_files.describe_sharding(sharding) == theirs.to_serialized_string()
