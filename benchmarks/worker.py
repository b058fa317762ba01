"""Measurements in a fresh process, so that compilation and peak memory count.

python -m benchmarks.worker save|restore|abstract|only PEER STATE DIRECTORY

Each work is then repeated in the same process. The median of the repeats is the *warm* figure.
"""

import gc
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from benchmarks.peers import PEERS, Peer, Target
from benchmarks.sizes import sized
from benchmarks.states import STATES, State
from generated import pretrain
from schemagen.storage.files import locate

REPEATS = sized(3, 1)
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


def warm(trials: list[Result]) -> Result:
    names = trials[0] if trials else ()
    return {f"warm {name}": statistics.median(each[name] for each in trials) for name in names}


def save(peer: Peer, make: Make, repeats: int) -> Result:
    """Leaves step 1 in the directory."""
    state = build(make)

    def timed(step: int) -> Result:
        return measure(("blocked", lambda: peer.start(state, step)), ("seconds", peer.wait))

    before = mebibytes("VmRSS")  # A manager takes its buffer ahead of the save.
    peer.open(state)
    time.sleep(sized(3, 0))  # The first steps of training.
    result = timed(1) | {"memory": mebibytes("VmHWM") - before}
    later = range(2, 2 + repeats)
    result |= warm([timed(step) for step in later])
    peer.close()
    for step in later:
        (locate(peer.directory) / str(step)).remove()
    return result


def timed_restore(peer: Peer, target: Target) -> Result:
    def load() -> Any:
        return jax.block_until_ready(jax.tree.leaves(peer.restore(target)))

    jax.block_until_ready(jax.numpy.zeros(1))
    return measure(("seconds", load))


def restore(peer: Peer, make: Make, repeats: int) -> Result:
    """The first restore traces the factory. The warm ones are into an abstract state."""
    result = timed_restore(peer, lambda: make(1))
    targets = (nnx.eval_shape(lambda: make(1)) for _ in range(repeats))
    return result | warm([timed_restore(peer, target) for target in targets])


def abstract(peer: Peer, make: Make, repeats: int) -> Result:
    """As `restore`, but the first one traces nothing either."""
    targets = (nnx.eval_shape(lambda: make(1)) for _ in range(1 + repeats))
    first, *later = (timed_restore(peer, target) for target in targets)
    return first | warm(later)


def only(peer: Peer, make: Make, repeats: int) -> Result:
    def load() -> Any:
        target = lambda: {"model": make(1)["model"]}  # noqa: E731
        return pretrain.restore(peer.directory, target, only=["params"]).state

    jax.block_until_ready(jax.numpy.zeros(1))
    return measure(("seconds", load))


if __name__ == "__main__":
    work, peer, name, directory = sys.argv[1:]
    repeats = 0 if name.startswith("10,000") else REPEATS  # Orbax takes minutes over those.
    print(json.dumps({work: globals()[work](PEERS[peer](directory), STATES[name], repeats)}))
