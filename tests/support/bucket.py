"""The controls of the bucket that `tests/bucket/run` or `run-s3` serves. See its README.md."""

import functools
import json
import os
import time
import urllib.parse
import urllib.request

from schemagen.storage.files import locate

URL = os.environ.get("BUCKET_URL", "")  # Empty outside the runners, where `control` fails.
SCHEME = URL.partition("://")[0]
IS_S3 = SCHEME == "s3"


def control(name, **body):
    data = None if name in ("counts", "bytes", "requests", "signers") else json.dumps(body).encode()
    with urllib.request.urlopen(f"{os.environ['BUCKET_CONTROL']}/{name}", data) as reply:
        return json.load(reply)


@functools.cache
def s3_client():
    """It goes past the proxy, so it meets no fault and is not counted."""
    import boto3

    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    return session.client("s3", endpoint_url=os.environ["BUCKET_DIRECT"])


def wipe():
    control("clear")
    if not IS_S3:
        url = f"{os.environ['STORAGE_EMULATOR_HOST']}/wipe?keep-buckets=1"
        urllib.request.urlopen(url).close()
    elif doomed := [{"Key": name} for name in objects()]:
        s3_client().delete_objects(Bucket="bkt", Delete={"Objects": doomed})
    control("reset")


def objects(prefix=""):
    """The version of each object, past every client's cache."""
    if IS_S3:
        items = s3_client().list_objects_v2(Bucket="bkt", Prefix=prefix).get("Contents", ())
        return {x["Key"]: (x["ETag"], x["LastModified"]) for x in items}
    url = f"{os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/b/bkt/o?prefix={prefix}"
    with urllib.request.urlopen(url) as reply:
        return {x["name"]: x["generation"] for x in json.load(reply).get("items", ())}


def put_folder_object(name):
    """As TensorFlow, a console or a mount writes one."""
    if IS_S3:
        s3_client().put_object(Bucket="bkt", Key=name, Body=b"")
        return
    query = urllib.parse.urlencode({"uploadType": "media", "name": name})
    url = f"{os.environ['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/bkt/o?{query}"
    urllib.request.urlopen(url, b"").close()


def fail_once(error):
    """Puts a question to the bucket that raises `error` the first time."""
    errors = [error]

    def question():
        if errors:
            raise errors.pop()
        return "answer"

    return locate(URL).with_retries("read", question)


def await_fault(has_ended=lambda: False):
    """Returns whether a fault struck."""
    deadline = time.monotonic() + 120
    while not (struck := control("counts")["faulted"]) and not has_ended():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return bool(struck or control("counts")["faulted"])
