"""A seeded walk in a bucket that saves, thins and rolls back, beside a model of the run."""

import contextlib
import random

import numpy as np
import pytest

import schemagen
from schemagen.storage.files import locate
from tests.support import bucket, history
from tests.support.bucket import control

RUN = f"{bucket.URL}/run"
POLICY = {"keep": 2, "keep_every": 2}
JOB = history.job(has_optimizer=True)


def state(seed):
    return history.state(a=seed) | {"mu": np.tile(history.values(seed + 1), 64)}


class Model:
    def __init__(self):
        self.seeds = {}  # Of every save on the present branch, by step.
        self.kept, self.thinned = set(), set()

    def train(self, rng):
        thin = rng.random() < 0.5
        with JOB.open_manager(RUN, state(0), thin=thin, **POLICY) as manager:
            step = manager.restore_or_init().number + 1
            self.seeds[step] = rng.randrange(1000)
            manager.save(state(self.seeds[step]), step=step)
        steps = sorted(self.kept | {step})
        self.kept = {x for x in steps if x % 2 == 0 or x in steps[-2:]}
        if thin:
            self.thinned |= self.kept - set(steps[-2:])

    def prune(self, rng):
        control("fault", status=403, count=1, skip=rng.randrange(80))
        with contextlib.suppress(schemagen.StorageError):
            schemagen.prune(RUN, thin=True)
        control("clear")
        self.check_weights()
        schemagen.prune(RUN, thin=True)
        self.thinned |= set(sorted(self.kept)[:-2])

    def roll_back(self, rng):
        step = rng.choice(sorted(self.kept))
        with JOB.open_manager(RUN, state(0), **POLICY) as manager:
            if step in self.thinned:
                with pytest.raises(schemagen.MismatchError, match="is thinned"):
                    manager.rollback(step)
                return
            manager.rollback(step)
        self.seeds = {x: seed for x, seed in self.seeds.items() if x <= step}
        self.kept &= self.seeds.keys()
        self.thinned &= self.kept

    def check_weights(self):
        assert [info.step for info in schemagen.steps(RUN)] == sorted(self.kept)
        for step in self.kept:
            restored = JOB.restore(RUN, history.state(), step=step, only=list(history.LEAVES))
            history.assert_holds(restored.state, a=self.seeds[step])

    def check(self):
        self.check_weights()
        for step in self.kept:
            nbytes = sum(file.size for file in locate(f"{RUN}/{step}").walk().values())
            assert (nbytes < state(0)["mu"].nbytes) == (step in self.thinned)
        for step in self.kept - self.thinned:
            restored = JOB.restore(RUN, state(0), step=step).state
            assert np.array_equal(restored["mu"], state(self.seeds[step])["mu"])
        found = {step: x["a"].max_abs for step, x in schemagen.statistics(RUN).items()}
        assert found == {step: abs(state(x)["a"]).max() for step, x in self.seeds.items()}


@pytest.mark.parametrize("seed", [0, 1])
def test_a_walk(seed):
    rng, model = random.Random(seed), Model()
    moves = [model.train] * 4 + rng.choices(
        [model.train, model.prune, model.roll_back], [3, 2, 1], k=8
    )
    for move in moves:
        move(rng)
        model.check()
    assert model.thinned
