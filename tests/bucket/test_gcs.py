"""What only gs:// has."""

import errno
import http.client

import pytest
import requests
import urllib3
from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError, TransportError

import schemagen
from tests.support.bucket import fail_once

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
