"""Seeded campaigns of damage. The tests run a sample, and `make torture` many more."""

import collections
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import tensorstore as ts
from flax import nnx

import schemagen
from tests.support import processes
from tests.support.project import standard
from tests.support.states import Bag, assert_same

BESIDE_THE_STEPS = {"_SCHEMAGEN_RUN", "_SCHEMAGEN_STATISTICS"}


def numbered(step, size=1 << 14):
    """A state from which its step can be told. Values over 1 KiB lie outside Orbax's index."""
    rng = np.random.default_rng(step)
    model = Bag(
        big=nnx.Param(jnp.asarray(rng.standard_normal(size, np.float32))),
        half=nnx.Param(jnp.asarray(rng.standard_normal((48, 48)).astype(jnp.bfloat16))),
        small=nnx.BatchStat(jnp.asarray(rng.standard_normal(4, np.float32))),
        rngs=nnx.Rngs(step),
    )
    return {"model": model}


def save_steps(module, directory, *steps):
    for step in steps:
        module.save(directory, numbered(step), step=step)


def names(directory):
    """Without the statistics and the record, which lie beside the steps."""
    return sorted(set(os.listdir(directory)) - BESIDE_THE_STEPS)


def flip(file, offset, mask=0x10):
    data = bytearray(file.read_bytes())
    data[offset] ^= mask
    file.write_bytes(data)


class Chunk(NamedTuple):
    size: int
    key: bytes
    file: Path
    offset: int


def chunks(index):
    """Where the values outside a small index lie. A data file may hold dead index nodes too."""
    store = ts.KvStore.open({"driver": "file", "path": f"{index}/"}).result()
    root = ts.ocdbt.dump(store).result()["versions"][-1]["root"]
    for entry in ts.ocdbt.dump(store, root["location"]).result()["entries"]:
        if "indirect_value" in entry:
            _, base, name, offset, size = entry["indirect_value"].split(":")
            yield Chunk(int(size), entry["key"], index / base / name, int(offset))


def flip_largest_chunk(folder):
    """Changes one byte of an array: the first by name, if several are of one size."""
    indexes = [manifest.parent for manifest in sorted(folder.rglob("manifest.ocdbt"))]
    found = [chunk for index in indexes for chunk in chunks(index)]
    chunk = min(found, key=lambda chunk: (-chunk.size, chunk.key))
    flip(chunk.file, chunk.offset + chunk.size // 2)
    return chunk


def judge(directory):
    """Exact, or a SchemagenError. A wrong value, a warning or another error fails."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", schemagen.SchemagenWarning)
        try:
            restored = standard().restore(directory, numbered(0))
        except schemagen.SchemagenError as error:
            return type(error).__name__
    assert_same(restored.state, numbered(2))
    assert (restored.step, restored.extras) == (2, {"epoch": 12345})
    return "exact"


def two_steps(directory, compress):
    for step in (1, 2):
        standard().save(
            directory, numbered(step), step=step, extras={"epoch": 12345}, compress=compress
        )
    return sorted(path for path in (directory / "2").rglob("*") if path.is_file())


def flip_campaign(directory, flips, compress=False):
    """Every other flip picks its file by size, and the rest evenly."""
    files, rng, tally = two_steps(directory, compress), random.Random(0), collections.Counter()
    sizes = [file.stat().st_size for file in files]
    for number in range(flips):
        (file,) = rng.choices(files, sizes if number % 2 else None)
        offset, mask = rng.randrange(file.stat().st_size), rng.randrange(1, 256)
        flip(file, offset, mask)
        tally[judge(directory)] += 1
        flip(file, offset, mask)
    return tally


def file_campaign(directory, compress=False):
    tally = collections.Counter()
    for file in two_steps(directory, compress):
        whole = file.read_bytes()
        for harm in (
            file.unlink,
            lambda f=file, w=whole: f.write_bytes(w[: len(w) // 2]),
            lambda f=file: f.write_bytes(b""),
        ):
            harm()
            tally[judge(directory)] += 1
            file.write_bytes(whole)
    return tally


def kill_campaign(directory, kills, commit_file=False):
    rng, tally, resumed = random.Random(0), collections.Counter(), 0
    for _ in range(kills):
        with processes.start(
            "save_forever", directory, commit_file, stdout=subprocess.PIPE
        ) as process:
            try:
                begun = [int(process.stdout.readline()) for _ in range(2)]
                time.sleep(rng.uniform(0, 0.3))
            finally:
                process.kill()
            begun += map(int, process.stdout.read().split())
        assert begun[0] == resumed + 1
        listed = [path for path in directory.iterdir() if "damaged" not in path.name]
        tally["left an unfinished step"] += any(
            not (p / "commit_success.txt").exists() for p in listed
        )
        with standard().open_manager(directory, numbered(0), commit_file=commit_file) as manager:
            restored = manager.restore()
        resumed = restored.step
        assert resumed >= begun[-1] - 1  # A save returns only once the one before it is committed.
        assert_same(restored.state, numbered(resumed))
        tally["resumed exactly"] += 1
    return tally


def main():
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        campaigns = {
            "300 flipped bytes": lambda: flip_campaign(run, 300),
            "300 flipped bytes, compressed": lambda: flip_campaign(run, 300, compress=True),
            "each file deleted, halved, emptied": lambda: file_campaign(run),
            "20 kills, commit by rename": lambda: kill_campaign(run, 20),
            "10 kills, commit by marker": lambda: kill_campaign(run, 10, commit_file=True),
        }
        for name, campaign in campaigns.items():
            print(f"{name}: {dict(campaign())}", flush=True)
            shutil.rmtree(run)


if __name__ == "__main__":
    sys.exit(main())
