import pytest

from tests.support import bucket

collect_ignore = ["test_seaweed.py"]  # It runs when it is named, under `run-s3 weed`.
collect_ignore.append("test_gcs.py" if bucket.IS_S3 else "test_s3.py")


@pytest.fixture(autouse=True)
def empty_bucket(monkeypatch):
    """Fails outside `run` and `run-s3`, before any gs:// or s3:// path is opened."""
    bucket.wipe()
    monkeypatch.setenv("SCHEMAGEN_RETRY_SECONDS", "1")
