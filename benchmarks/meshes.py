"""What a sharded state costs in bytes, on eight simulated devices: `python -m benchmarks.meshes`.

Each device stands for one host. The state is one layer of Llama 3 8B, in float32.
"""

import collections
import gc
import json
import math
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

jax.config.update("jax_num_cpu_devices", 8)

import optax  # noqa: E402

from benchmarks.sizes import sized  # noqa: E402
from benchmarks.tables import heading, row  # noqa: E402
from schemagen.arrays.regions import to_region  # noqa: E402
from schemagen.checkpoint import readers  # noqa: E402
from schemagen.checkpoint.save.write import deal  # noqa: E402
from schemagen.storage.files import locate  # noqa: E402
from tests.support.project import REPOSITORY, generate  # noqa: E402

WIDTH, KEYS, HIDDEN = sized((4096, 1024, 14336), (32, 8, 64))
SHAPES = [(WIDTH, WIDTH), (WIDTH, KEYS), (WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
MESH = jax.sharding.Mesh(jax.devices(), ("x",))
ROWS, COLUMNS = (jax.NamedSharding(MESH, spec) for spec in (jax.P("x"), jax.P(None, "x")))
ONE_DEVICE = jax.sharding.make_single_device_sharding(jax.devices()[0])
MEBIBYTE = 2**20
JOB = generate('w: Params = Params(under="w")\nmoments: OptState = OptState(under="moments")')


def weights(sharding: jax.sharding.Sharding) -> list[jax.Array]:
    draw = jax.jit(jax.random.normal, static_argnums=1, out_shardings=sharding)
    return [draw(jax.random.key(seed), shape) for seed, shape in enumerate(SHAPES)]


def bytes_read_so_far() -> int:
    """Needs Linux."""
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def read_on_another_mesh(saved: jax.sharding.Sharding, wanted: jax.sharding.Sharding) -> float:
    """Each host opens the checkpoint for itself, and reads the shards of its device."""
    with tempfile.TemporaryDirectory() as run:
        JOB.save(run, {"w": weights(saved)}, step=1)
        place = locate(run) / "1"
        checkpoint = readers.describe(place)
        before = bytes_read_so_far()
        for device in jax.devices():
            reader = readers.open_reader(checkpoint, place)
            for leaf in checkpoint.manifest.inventory.leaves:
                index = wanted.devices_indices_map(leaf.shape)[device]
                reader.read([(leaf, to_region(index, leaf.shape))])
        return (bytes_read_so_far() - before) / MEBIBYTE


def fullest_device() -> int:
    buffers: dict[Any, dict[int, int]] = collections.defaultdict(dict)
    for array in jax.live_arrays():
        for shard in array.addressable_shards if array.ndim == 2 else ():
            buffers[shard.device][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return max((sum(sizes.values()) for sizes in buffers.values()), default=0)


def peak_of(work: Callable[[], object]) -> float:
    """Looks at the live arrays whenever a function of schemagen or of this file returns."""
    peaks = [0]

    def look(frame: Any, event: str, result: object) -> None:
        is_ours = re.search(r"schemagen/(state|arrays)|meshes", frame.f_code.co_filename)
        if event == "return" and is_ours and frame.f_code.co_name != "<genexpr>":
            peaks.append(fullest_device())

    gc.collect()
    sys.setprofile(look)
    work()
    sys.setprofile(None)
    return max(peaks) / MEBIBYTE


def make_state() -> dict[str, Any]:
    w = weights(ROWS)
    return {"w": w, "moments": optax.adam(0.1).init(w)}


def warm_start() -> None:
    with tempfile.TemporaryDirectory() as root:
        JOB.save(f"{root}/base", {"w": weights(ROWS)}, step=1)
        with JOB.open_manager(f"{root}/run", make_state) as manager:
            ours = peak_of(lambda: manager.restore_or_init(init_from=f"{root}/base"))
    heading("The factory")
    row("The fullest device in a warm start with Adam", ours, peak_of(make_state), unit="MiB")


def replicas() -> None:
    """Deals the shards as a save does. SmolLM2 stacks its layers, so its leaves are few."""
    lock = json.loads((REPOSITORY / "schemas/llama.lock").read_text())
    models = {"SmolLM2": [leaf["shape"] for leaf in lock["leaves"]], "Llama 3 8B": SHAPES * 32}
    heading("The mean")
    for name, shapes in models.items():
        sizes = [4 * math.prod(shape) / MEBIBYTE for shape in shapes] * 3  # With Adam's moments.
        for count in (4, 8, 16):
            loads: collections.Counter[int] = collections.Counter()
            for size, owner in zip(sizes, deal(sizes, range(count)), strict=True):
                loads[owner] += size
            busiest, mean = max(loads.values()), sum(sizes) / count
            row(f"What the busiest of {count} replicas writes: {name}", busiest, mean, unit="MiB")


def main() -> None:
    size = 4 * sum(map(math.prod, SHAPES)) / MEBIBYTE
    moves = {
        "saved by rows, restored by columns": (ROWS, COLUMNS),
        "saved by columns, restored by rows": (COLUMNS, ROWS),
        "saved on one device, restored by rows": (ONE_DEVICE, ROWS),
        "saved on one device, restored by columns": (ONE_DEVICE, COLUMNS),
    }
    heading("The state")
    for name, shardings in moves.items():
        row(
            f"Bytes that eight hosts read: {name}",
            read_on_another_mesh(*shardings),
            size,
            unit="MiB",
        )
    warm_start()
    replicas()


if __name__ == "__main__":
    main()
