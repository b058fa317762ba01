import pytest

from tests.support import bucket


@pytest.fixture(autouse=True)
def empty_bucket(monkeypatch):
    """Fails outside `tests/bucket/run`, before any gs:// path is opened."""
    bucket.wipe()
    monkeypatch.setenv("SCHEMAGEN_RETRY_SECONDS", "1")
