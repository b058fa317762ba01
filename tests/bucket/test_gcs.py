"""What only gs:// has."""

import errno
import http.client
import os

import pytest
import requests
import urllib3
from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError, TransportError

import schemagen
from tests.support.bucket import fail_once
from tests.support.damage import numbered

TRANSIENT = [
    ConnectionResetError(errno.ECONNRESET, "reset"),
    TransportError(requests.ConnectionError()),
    exceptions.BadGateway(""),
    exceptions.TooManyRequests(""),
    http.client.BadStatusLine(""),
    http.client.IncompleteRead(b""),
    http.client.ResponseNotReady(),
    requests.Timeout(),
    requests.exceptions.ChunkedEncodingError(),
    urllib3.exceptions.PoolError(None, ""),
    urllib3.exceptions.ProtocolError(),
    urllib3.exceptions.SSLError(),
    urllib3.exceptions.TimeoutError(),
]


@pytest.mark.parametrize("error", TRANSIENT, ids=lambda error: type(error).__name__)
@pytest.mark.floors
def test_what_googles_client_calls_transient_is_retried(error):
    assert fail_once(error) == "answer"


@pytest.mark.parametrize("error", [exceptions.Forbidden(""), DefaultCredentialsError()])
def test_a_refusal_is_not_retried(error):
    with pytest.raises(schemagen.StorageError, match=type(error).__name__):
        fail_once(error)


def test_a_hierarchical_bucket_keeps_no_folder_of_a_deleted_checkpoint(module):
    buckets = f"{os.environ['STORAGE_EMULATOR_HOST']}/storage/v1/b"
    requests.post(buckets, json={"name": "hns"}).raise_for_status()
    with module.open_manager("gs://hns/run", numbered(0), keep=2) as manager:
        for step in (1, 2, 3):
            manager.save(numbered(step), step=step)
        manager.rollback(2)
    folders = [
        x["name"].split("/")[1] for x in requests.get(f"{buckets}/hns/folders").json()["items"]
    ]
    assert set(folders) == {"", "2", "3.rolled-back", "_SCHEMAGEN_STATISTICS"}
