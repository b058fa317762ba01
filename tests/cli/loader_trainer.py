"""A trainer with a real `datasets` loader. It needs the generated module `job`."""

import sys

import datasets
import job
import numpy as np
from trainer import STEPS, make_state


def train(workdir, fault):
    table = datasets.Dataset.from_dict({"x": range(48)})
    data = table.to_iterable_dataset(num_shards=2).batch(4)
    fresh = ["data"] if fault == "unused-and-restarted" else []
    with job.open_manager(workdir, make_state, every=1) as manager:
        state = manager.restore_or_init(extras={"data": data}, fresh=fresh).state
        batches = iter(data)
        for _ in manager.until(STEPS):
            batch = next(batches)["x"]
            state["weights"] += np.float32(1 if fault == "unused-and-restarted" else sum(batch))
            manager.save(state)


if __name__ == "__main__":
    train(*sys.argv[1:])
