"""Evaluates each step of a run as it is committed: `python -m examples.evaluate RUN [SECONDS]`."""

import sys

import schemagen
from examples.train import make_data, make_state
from generated import example

run, batch = sys.argv[1], next(make_data())
for step in schemagen.follow(run, timeout=float(sys.argv[2]) if sys.argv[2:] else 60):
    try:
        state = example.restore(run, make_state, step=step, only=["params", "nnx_aux"]).state
        state["model"].eval()
        accuracy = (state["model"](batch[:, :-1]).argmax(-1) == batch[:, 1:]).mean()
        schemagen.add_metrics(run, step, {"accuracy": accuracy})
    except schemagen.CheckpointNotFoundError:
        print(f"Step {step}: missed, since the trainer has deleted it", flush=True)
    else:
        print(f"Step {step}: accuracy {accuracy:.2f}", flush=True)
