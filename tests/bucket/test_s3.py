"""What only s3:// has: AWS's settings, its errors, and moves by copy."""

import socket
import subprocess
import sys

import numpy as np
import pytest
from botocore import exceptions
from botocore.stub import Stubber

import schemagen
from schemagen.storage.backends import s3
from schemagen.storage.backends.s3 import find_account
from schemagen.storage.files import locate
from tests.support import bucket
from tests.support.bucket import control
from tests.support.damage import numbered, save_steps
from tests.support.project import REPOSITORY
from tests.support.states import assert_same

RUN = "s3://bkt/run"


def client_error(status, code):
    reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return exceptions.ClientError(reply, "GetObject")


TRANSIENT = [
    client_error(400, "RequestTimeout"),
    client_error(409, "ConditionalRequestConflict"),
    client_error(502, "502"),
    client_error(503, "SlowDown"),
    exceptions.ConnectionClosedError(endpoint_url=""),
    exceptions.EndpointConnectionError(endpoint_url=""),
    exceptions.IncompleteReadError(actual_bytes=1, expected_bytes=2),
    exceptions.ReadTimeoutError(endpoint_url=""),
    exceptions.ResponseStreamingError(error=""),
]


@pytest.fixture
def no_keys(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)


def signers_of_a_life(module):
    """The access keys and regions with which the requests of a save and a restore are signed."""
    save_steps(module, RUN, 1)
    assert_same(module.restore(RUN, numbered(0)).state, numbered(1))
    return control("signers")


@pytest.mark.parametrize("error", TRANSIENT, ids=str)
@pytest.mark.floors
def test_what_botocore_calls_transient_is_retried(error):
    assert bucket.fail_once(error) == "answer"


def test_a_refusal_is_not_retried():
    with pytest.raises(schemagen.StorageError, match="AccessDenied"):
        bucket.fail_once(client_error(403, "AccessDenied"))


@pytest.mark.floors
def test_keys_that_expire_during_a_read_are_no_damage(module):
    save_steps(module, RUN, 1)
    control("fault", status=400, count=3, kind="read", path="/d/")
    assert_same(module.restore(RUN, numbered(0)).state, numbered(1))
    assert control("counts")["faulted"] == 3


def test_missing_credentials_are_no_empty_run(module, no_keys):
    with (
        pytest.raises(schemagen.StorageError, match="needs AWS credentials"),
        module.open_manager(RUN, lambda: numbered(0)) as manager,
    ):
        manager.restore_or_init()


def test_a_missing_profile_is_named(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    with pytest.raises(schemagen.StorageError, match="mistyped"):
        schemagen.steps(RUN)


def test_both_clients_take_keys_region_and_endpoint_from_variables(module, monkeypatch, capfd):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9000/")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9000/other-service")
    assert signers_of_a_life(module) == ["dummy eu-west-1"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("source", ["credentials file", "config file", "process"])
@pytest.mark.floors
def test_both_clients_follow_a_profile(module, no_keys, monkeypatch, tmp_path, capfd, source):
    keys = "aws_access_key_id = team\naws_secret_access_key = secret\n"
    config = "[profile work]\nregion = eu-north-1\nendpoint_url = http://127.0.0.1:9000\n"
    if source == "credentials file":
        (tmp_path / "credentials").write_text(f"[work]\n{keys}")
    elif source == "config file":
        config += keys
    else:
        reply = '{"Version": 1, "AccessKeyId": "team", "SecretAccessKey": "s", "SessionToken": "t"}'
        (tmp_path / "reply").write_text(reply)
        config += f"credential_process = cat {tmp_path / 'reply'}\n"
    (tmp_path / "config").write_text(config)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    assert signers_of_a_life(module) == ["team eu-north-1"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.floors
def test_a_large_object_is_copied_in_parts(monkeypatch):
    monkeypatch.setattr(s3, "_COPY_BYTES", 1 << 25)
    data = np.random.default_rng(0).bytes(33 << 20)
    locate(RUN).write({"old": data})
    locate(f"{RUN}/old").move(locate(f"{RUN}/new"))
    assert control("counts")["move"] == 2
    assert locate(RUN).list() == {"new": False}
    assert locate(f"{RUN}/new").read() == data


@pytest.mark.slow
def test_the_demo():
    command = [sys.executable, "-m", "examples.demo", "s3://bkt/demos"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("bit for bit") == 2
    assert any(name.endswith("interrupted/60/commit_success.txt") for name in bucket.objects())


@pytest.fixture
def settings(monkeypatch, tmp_path):
    """Writes AWS's config file."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return lambda text: (tmp_path / "config").write_text(f"[default]\n{text}")


@pytest.mark.parametrize(
    "endpoint", ["https://s3.amazonaws.com", "https://s3.us-gov-west-1.amazonaws.com"]
)
def test_on_amazon_boto3_finds_the_region(monkeypatch, endpoint):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with Stubber(find_account().client) as amazon:
        amazon.add_response(
            "list_objects_v2",
            {"ResponseMetadata": {"HTTPHeaders": {"x-amz-bucket-region": "us-gov-east-1"}}},
        )
        specs = [locate(RUN).key_store() for _ in range(2)]
    assert [(spec["aws_region"], spec.get("endpoint")) for spec in specs] == [
        ("us-gov-east-1", None)
    ] * 2


@pytest.mark.floors
def test_a_store_that_wants_the_bucket_in_its_host_name(module, monkeypatch, settings):
    settings("s3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:9000")
    resolve = socket.getaddrinfo  # TensorStore's curl knows that such a name is loopback.
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *rest, **more: resolve("127.0.0.1", *rest, **more)
    )
    signers_of_a_life(module)
    assert [line for line in control("requests") if " /bkt" in line] == []
    assert "run/1/commit_success.txt" in bucket.objects()


@pytest.mark.floors
def test_a_claim_carries_no_checksum_that_a_store_may_refuse():
    sent = []
    events = find_account().client.meta.events
    events.register(
        "before-send.s3.PutObject", lambda request, **_: sent.extend(request.headers), "spy"
    )
    assert locate(f"{RUN}/claim").create(b"ours")
    events.unregister("before-send.s3.PutObject", unique_id="spy")
    assert "If-None-Match" in sent
    assert [name for name in sent if "checksum" in name.lower() or "trailer" in name.lower()] == []


def test_a_store_that_ignores_the_condition_is_refused(module, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://localhost:9000")
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "its own client")
    monkeypatch.setattr(locate(RUN)._backend, "_proven_endpoints", set())
    find_account().client.meta.events.register(
        "provide-client-params.s3.PutObject", lambda params, **_: params.__delitem__("IfNoneMatch")
    )
    with pytest.raises(schemagen.StorageError, match="ignores `If-None-Match"):
        save_steps(module, RUN, 1)
    assert bucket.objects() == {}


def test_rotated_keys_are_read(module, no_keys, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    for key in ("first", "second"):
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n"
        )
        bucket.wipe()
        assert signers_of_a_life(module) == [f"{key} us-east-1"]


@pytest.mark.parametrize("name", ["run#2", "a%20b", "a b+c", "run?x=1"])
def test_odd_names_harm_no_other_object(module, name):
    locate("s3://bkt/x").write({"run": b"another's"})
    save_steps(module, f"s3://bkt/x/{name}", 1)
    assert_same(module.restore(f"s3://bkt/x/{name}", numbered(0)).state, numbered(1))
    assert locate("s3://bkt/x/run").read() == b"another's"
