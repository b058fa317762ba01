"""Races, permissions and emptied folders, on a real store. Run it under `run-s3 weed`."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import schemagen
from schemagen.storage.files import locate
from tests.support import bucket
from tests.support.damage import numbered, save_steps
from tests.support.project import run
from tests.support.states import assert_same

RUN = "s3://bkt/run"


@pytest.fixture(autouse=True)
def on_seaweed():
    assert os.environ["BUCKET_SERVER"] == "weed"


def resume(module, directory=RUN):
    with module.open_manager(directory, lambda: numbered(0)) as manager:
        return manager.restore_or_init()


def race(action):
    """What `action` returns for each of two threads that start together."""
    barrier = threading.Barrier(2)

    def runner(number):
        barrier.wait()
        return action(number)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(runner, (0, 1)))


@pytest.mark.parametrize("name", range(20))
def test_of_two_claims_one_wins(name):
    file = locate(f"{RUN}/{name}")
    assert sorted(race(lambda number: file.create(bytes([number])))) == [False, True]


def test_of_two_writers_that_race_one_commits_its_own_values(module):
    states = [numbered(10), numbered(11)]
    for step in range(1, 9):

        def save(number, step=step):
            try:
                module.save(RUN, states[number], step=step)
            except schemagen.StepError:
                return False
            return True

        bucket.control("latency", seconds=0.01)  # So that both find the step free.
        wins = race(save)
        bucket.control("clear")
        assert sorted(wins) == [False, True]
        assert_same(module.restore(RUN, numbered(0)).state, states[wins.index(True)])
    claims = [x for x in bucket.control("requests") if x.startswith("PUT") and "CLAIM" in x]
    assert len(claims) > 8


def test_a_key_without_permission_gets_an_error_and_no_empty_run(module, monkeypatch):
    save_steps(module, RUN, 1)
    before = bucket.objects()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "denied")
    with pytest.raises(schemagen.StorageError, match="AccessDenied"):
        resume(module)
    with pytest.raises(schemagen.StorageError, match="AccessDenied"):
        save_steps(module, RUN, 2)
    assert (run("verify", RUN).code, bucket.objects()) == (3, before)


def test_no_write_makes_a_missing_bucket(module):
    place = locate("s3://mistyped/run")
    writes = [
        lambda: save_steps(module, place.url, 1),
        lambda: place.write({"file": b"x"}),
        lambda: place.create(b"x"),
        lambda: place.write_with(lambda path: Path(path).write_bytes(b"x")),
    ]
    for write in writes:
        with pytest.raises(schemagen.StorageError, match="NoSuchBucket"):
            write()
    assert [x["Name"] for x in bucket.s3_client().list_buckets()["Buckets"]] == ["bkt"]


def test_an_emptied_folder_is_no_step(module):
    save_steps(module, RUN, 1, 2)
    assert run("rollback", RUN, 1).code == 0
    listed = bucket.s3_client().list_objects_v2(Bucket="bkt", Prefix="run/", Delimiter="/")
    assert {"Prefix": "run/2/"} in listed["CommonPrefixes"]
    assert_same(resume(module).state, numbered(1))
    assert run("verify", RUN).code == 0
    with pytest.raises(schemagen.CheckpointNotFoundError):
        module.restore(f"{RUN}/2", numbered(0))
    module.save(RUN, numbered(7), step=2)
    assert_same(resume(module).state, numbered(7))
