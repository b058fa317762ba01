"""Reading a run without its model."""

import datetime
import json
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import schemagen
from schemagen.checkpoint.readers.orbax import OrbaxReader
from tests.support import plain_orbax
from tests.support.damage import flip_largest_chunk, numbered, save_steps
from tests.support.project import run
from tests.support.states import assert_same_arrays, files, leaves, to_numpy


def test_steps(module, tmp_path):
    assert schemagen.steps(tmp_path / "not yet") == []
    plain_orbax.save(tmp_path, 2, state=module.to_checkpoint(numbered(2)))
    module.save(tmp_path, numbered(10), step=10, metrics={"loss": jnp.bfloat16(0.5), "n": 3})
    (tmp_path / "11").mkdir()
    theirs, ours = schemagen.steps(tmp_path)
    assert (theirs.step, theirs.metrics, ours.metrics, ours.path) == (
        2,
        {},
        {"loss": 0.5, "n": 3},
        tmp_path / "10",
    )
    assert ours.nbytes == sum(to_numpy(x).nbytes for x in leaves(numbered(0)).values())
    assert theirs.time < ours.time < datetime.datetime.now(datetime.UTC) and theirs.nbytes > 2**15


def test_follow_yields_each_step_once_as_it_comes(module, tmp_path):
    writer = threading.Thread(target=save_steps, args=(module, tmp_path / "run", *range(1, 12)))
    writer.start()
    following = schemagen.follow(tmp_path / "run", after=2, timeout=60)
    assert [next(following) for _ in range(9)] == list(range(3, 12))
    writer.join()
    assert list(schemagen.follow(tmp_path / "run", after=10, timeout=0.05)) == [11]


def test_load_reads_and_checks_only_what_is_asked_for(module, tmp_path):
    save_steps(module, tmp_path, 1, 2)
    assert_same_arrays(
        schemagen.load(tmp_path, step=1), {p: to_numpy(x) for p, x in leaves(numbered(1)).items()}
    )
    flip_largest_chunk(tmp_path / "2")
    assert list(schemagen.load(tmp_path, under=["model/small", "*/half"])) == [
        "model/half",
        "model/small",
    ]
    with pytest.raises(schemagen.DamageError, match="model/big"):
        schemagen.load(tmp_path)
    with pytest.raises(schemagen.UsageError, match="did you mean 'model/small'"):
        schemagen.load(tmp_path, under="model/smal")


def test_diff(module, tmp_path, monkeypatch):
    changed = numbered(1)
    changed["model"].big[...] = changed["model"].big[...].at[7].add(0.25)
    changed["model"].small = nnx.BatchStat(jnp.ones(5))
    changed["model"].new = nnx.Param(jnp.ones(1))
    save_steps(module, tmp_path / "a", 1)
    module.save(tmp_path / "b", changed, step=1)
    plain_orbax.save(tmp_path / "plain", 1, state=module.to_checkpoint(numbered(1)))
    before = files(tmp_path)

    def rows(other, *options):
        result = run("diff", tmp_path / "a", tmp_path / other, "--format", "json", *options)
        found = json.loads(result.out)["differences"]
        assert result.code == bool(found)
        return [
            (row["path"], row["change"], row["largest"] and np.round(row["largest"], 5))
            for row in found
        ]

    assert rows("plain") == []
    assert rows("b", "--values")[0] == ("model/big", "values", 0.25)
    monkeypatch.setattr(OrbaxReader, "read", None)
    assert rows("b") == [
        ("model/big", "values", None),
        ("model/new", "only in b", None),
        ("model/small", "shape", None),
    ]
    assert files(tmp_path) == before


def test_show_gives_the_steps_and_why_each_is_kept(module, tmp_path):
    plain_orbax.save(tmp_path, 0, state=module.to_checkpoint(numbered(0)))
    with module.open_manager(
        tmp_path, numbered(0), keep_every=3, keep_best=schemagen.Best("loss")
    ) as manager:
        for step, loss in enumerate([1, 2, 3, np.nan, 5], 1):
            manager.save(numbered(step), step=step, metrics={"loss": loss})
    (tmp_path / "6.damaged").mkdir()
    shown = json.loads(run("show", tmp_path, "--format", "json").out)
    reasons = {
        0: ["not schemagen's to delete"],
        1: ["best loss"],
        3: ["multiple of 3"],
        5: ["latest"],
    }
    assert ({x["step"]: x["kept"] for x in shown["steps"]}, shown["set_aside"]) == (
        reasons,
        ["6.damaged"],
    )
