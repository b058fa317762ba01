"""One measurement in a fresh process, so that compilation and peak memory count.

python -m benchmarks.worker save|restore|again|abstract|only PEER STATE DIRECTORY
"""

import gc
import io
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import schemagen
from benchmarks.states import STATES, State
from generated import pretrain

Make = Callable[[int], State]
Result = dict[str, float]


def build(make: Make) -> State:
    """Random throughout, since the zeros of new moments would flatter compression."""
    rng = np.random.default_rng(0)

    def random_like(shape: jax.ShapeDtypeStruct) -> jax.Array:
        if jax.dtypes.issubdtype(shape.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        noise = rng.standard_normal(shape.shape, np.float32) * 0.02
        return jax.device_put(np.asarray(noise).astype(shape.dtype), may_alias=False)

    graphdef, abstract = nnx.split(nnx.eval_shape(lambda: make(0)))
    return nnx.merge(graphdef, jax.block_until_ready(jax.tree.map(random_like, abstract)))


def mebibytes(field: str) -> float:
    """Needs Linux."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(*phases: tuple[str, Callable[[], Any]]) -> Result:
    """Seconds from the start to the end of each phase, and the memory that they added at most."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    result, before, start = {}, mebibytes("VmRSS"), time.perf_counter()
    for name, phase in phases:
        kept = phase()
        result[name] = time.perf_counter() - start
    del kept
    return result | {"memory": mebibytes("VmHWM") - before}


def save(peer: str, make: Make, directory: str) -> Result:
    """The first save of a process, and a later one."""
    state = build(make)
    if peer == "raw":
        return measure(("seconds", lambda: write_raw(state, Path(directory))))
    if peer == "boto3":
        return save_with_boto3(state, directory)
    manager: Any
    before = mebibytes("VmRSS")  # A manager takes its buffer ahead of the save.
    if peer == "orbax":
        manager = ocp.CheckpointManager(directory)
        wait = manager.wait_until_finished
    else:
        manager = pretrain.open_manager(directory, state, compress=peer == "compressed" or None)
        wait = manager.wait

    def start(step: int) -> None:
        if peer == "orbax":
            manager.save(step, args=ocp.args.StandardSave(nnx.state(state)))
        else:
            manager.save(state, step=step)

    with manager:
        manager.latest_step()  # As at a resume. It makes the bucket's client.
        time.sleep(3)  # The first steps of training.
        result = measure(("blocked", lambda: start(1)), ("seconds", wait))
        result["memory"] = mebibytes("VmHWM") - before
        if peer != "compressed" and "://" not in directory and len(jax.tree.leaves(state)) < 2000:
            later = measure(("blocked", lambda: start(2)), ("seconds", wait))
            result |= {f"later {name}": value for name, value in later.items()}
    if "later seconds" in result:
        shutil.rmtree(Path(directory, "2"))
    return result


def write_raw(state: State, directory: Path) -> None:
    directory.mkdir()
    with open(directory / "bytes", "wb") as file:
        for leaf in jax.tree.leaves(nnx.state(state, nnx.Not(nnx.RngKey))):
            file.write(np.asarray(leaf).reshape(-1).view(np.uint8).data)
        file.flush()
        os.fsync(file.fileno())


def save_with_boto3(state: State, directory: str) -> Result:
    """The same bytes as one object. Neither joining them nor making the client is timed."""
    leaves = jax.tree.leaves(nnx.state(state, nnx.Not(nnx.RngKey)))
    data = io.BytesIO(b"".join(np.asarray(leaf).tobytes() for leaf in leaves))
    client, bucket, key = open_object(directory)
    return measure(("seconds", lambda: client.upload_fileobj(data, bucket, key)))


def restore_with_boto3(directory: str) -> Result:
    client, bucket, key = open_object(directory)
    return measure(("seconds", lambda: client.download_fileobj(bucket, key, io.BytesIO())))


def open_object(url: str) -> tuple[Any, str, str]:
    import boto3

    bucket, _, key = url.removeprefix("s3://").partition("/")
    return boto3.client("s3"), bucket, key


def restore(peer: str, make: Make, directory: str, only: Any = None) -> Result:
    """From nothing to a usable state, so both sides trace the factory."""

    def with_orbax() -> State:
        graphdef, abstract = nnx.split(nnx.eval_shape(lambda: make(1)))
        with ocp.CheckpointManager(directory) as plain:
            return nnx.merge(graphdef, plain.restore(1, args=ocp.args.StandardRestore(abstract)))

    def with_schemagen() -> State:
        def target() -> State:
            return {"model": make(1)["model"]} if only else make(1)

        return pretrain.restore(directory, target, only=only).state

    jax.block_until_ready(jax.numpy.zeros(1))
    if peer == "raw":
        return measure(("seconds", lambda: np.fromfile(Path(directory, "bytes"), np.uint8)))
    if peer == "boto3":
        return restore_with_boto3(directory)
    load = with_orbax if peer == "orbax" else with_schemagen
    return measure(("seconds", lambda: jax.block_until_ready(nnx.state(load()))))


def again(peer: str, make: Make, directory: str) -> Result:
    """A later restore in one process, into an abstract state, as an evaluator does."""

    def with_orbax(target: State) -> Any:
        with ocp.CheckpointManager(directory) as plain:
            return plain.restore(1, args=ocp.args.StandardRestore(nnx.state(target)))

    def with_schemagen(target: State) -> Any:
        return nnx.state(pretrain.restore(directory, target).state)

    load = with_orbax if peer == "orbax" else with_schemagen
    jax.block_until_ready(load(nnx.eval_shape(lambda: make(1))))
    target = nnx.eval_shape(lambda: make(1))
    return measure(("seconds", lambda: jax.block_until_ready(load(target))))


def abstract(peer: str, make: Make, directory: str) -> Result:
    """A first restore that traces nothing. As for boto3, making the client is not timed."""
    if peer == "boto3":
        return restore_with_boto3(directory)
    target = nnx.eval_shape(lambda: make(1))
    schemagen.steps(directory)
    jax.block_until_ready(jax.numpy.zeros(1))
    return measure(("seconds", lambda: pretrain.restore(directory, target).state))


def only(peer: str, make: Make, directory: str) -> Result:
    return restore(peer, make, directory, ["params"])


if __name__ == "__main__":
    work, peer, name, directory = sys.argv[1:]
    print(json.dumps({work: globals()[work](peer, STATES[name], directory)}))
