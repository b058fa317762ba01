"""The emulator's controls. See tests/bucket/README.md."""

import json
import os
import time
import urllib.request


def control(name, **body):
    data = None if name in ("counts", "requests") else json.dumps(body).encode()
    with urllib.request.urlopen(f"{os.environ['BUCKET_CONTROL']}/{name}", data) as reply:
        return json.load(reply)


def wipe():
    control("clear")
    urllib.request.urlopen(f"{os.environ['STORAGE_EMULATOR_HOST']}/wipe?keep-buckets=1").close()
    control("reset")


def objects(prefix=""):
    """The generation of each object, past every client's cache."""
    url = f"{os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/b/bkt/o?prefix={prefix}"
    with urllib.request.urlopen(url) as reply:
        return {x["name"]: x["generation"] for x in json.load(reply).get("items", ())}


def await_fault(has_ended=lambda: False):
    """Returns whether a fault struck."""
    deadline = time.monotonic() + 120
    while not (struck := control("counts")["faulted"]) and not has_ended():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return bool(struck or control("counts")["faulted"])
