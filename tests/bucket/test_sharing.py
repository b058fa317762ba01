"""`copy`, `average` and `prune`, between a disk and a bucket."""

import numpy as np

import schemagen
from tests.support import bucket, history
from tests.support.project import run

RUN, MEAN = f"{bucket.URL}/run", f"{bucket.URL}/mean"


def test_up_within_and_down_again(tmp_path):
    job = history.job()
    for step in (1, 2, 3):
        job.save(tmp_path / "run", history.state(a=step), step=step)
        schemagen.copy(tmp_path / "run", RUN)
    assert list(schemagen.prune(RUN, keep=2).deleted) == ["1"]
    assert not [name for name in bucket.objects() if "run/1/" in name]
    schemagen.average(RUN, MEAN, last=2)
    assert run("verify", MEAN).code == 0
    schemagen.copy(MEAN, tmp_path / "mean")
    mean = job.restore(tmp_path / "mean", history.state).state["a"]
    assert np.array_equal(mean, (history.values(2) + history.values(3)) / 2)
