"""What a host reports to host 0."""

import pickle

import jax
import numpy as np
from jax.sharding import Mesh

from schemagen.arrays import checksums, regions
from schemagen.checkpoint.save import pending
from tests.support.project import generate


def test_a_report_has_48_bytes_a_leaf_however_many_shards(tmp_path, monkeypatch):
    sharding = jax.NamedSharding(Mesh(jax.devices(), ("x",)), jax.P("x"))
    values = np.random.default_rng(0).standard_normal((200, 8), np.float32)
    shares, seal = [], pending.PendingSave.seal

    def watch(self, received, *rest):
        shares.extend(received)
        return seal(self, received, *rest)

    monkeypatch.setattr(pending.PendingSave, "seal", watch)
    generate("all: Aux = Aux()").save(tmp_path, jax.device_put(list(values), sharding), step=1)
    (share,) = shares
    assert len(pickle.dumps(share)) < 48 * len(values) + 1000
    expected = [checksums.partial_sum(row, regions.whole((8,)), (8,)) for row in values]
    assert sorted(share.totals.sums.tolist()) == sorted(expected)
