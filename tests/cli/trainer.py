"""A tiny trainer, with a flag that plants a fault. It needs the generated module `job`."""

import argparse
import random
import shutil
import time

import job
import numpy as np

import schemagen

STEPS = 6


class Batches:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1
        return np.sin(np.arange(3) + self.position)

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def make_state():
    return {"weights": np.ones(3, np.float32), "noise": np.random.default_rng(1)}


def train(workdir, fault):
    random.seed(0)
    if fault == "wipe":
        shutil.rmtree(workdir, ignore_errors=True)
    data = Batches()
    extras = {} if fault == "iterator" else {"data": data}
    with job.open_manager(
        workdir, make_state, every=1, keep=2 if fault == "average" else 1
    ) as manager:
        if fault in ("no-restore", "replay"):
            state, steps = make_state(), range(1, STEPS + 1)
        else:
            state, steps = manager.restore_or_init(extras=extras).state, manager.until(STEPS)
        for since_start, step in enumerate(steps, 1):
            rate = 1 / (since_start if fault == "schedule" else step)
            noise = state["noise"].random()
            if fault == "global-generator":
                noise = random.random()
            if fault == "no-seed":
                noise = np.random.default_rng().random()
            state["weights"] += np.float32(rate * (next(data) + noise))
            metrics = {"loss": state["weights"].sum(), "seconds": time.time()}
            if fault == "replay" and step <= (manager.latest_step() or 0):
                continue
            manager.save(state, step=step, extras=extras, metrics=metrics)
    has_restarted = since_start < STEPS
    if fault == "rollback" and has_restarted:
        job.save(workdir, state, step=STEPS + 1, extras=extras)
    if fault == "average":
        schemagen.average(workdir, f"{workdir}/mean", last=1 + has_restarted)
    if fault == "rollback" and not has_restarted:
        job.save(workdir, state, step=STEPS + 1, extras=extras)
        with job.open_manager(workdir, make_state) as manager:
            manager.rollback(STEPS, extras=extras)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--workdir")
    parser.add_argument("--fault")
    train(**vars(parser.parse_args()))
