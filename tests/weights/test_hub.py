"""Folders of a repository, from a stand-in for the Hub that lies on the disk."""

import shutil

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

import schemagen
from tests.support.published import mapped, publish


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folders = ["main", "main/a[1]", "main/a[1]/deep", "refs/pr/1/a[1]"]
    for number, folder in enumerate(folders):
        tensors = {"w": np.float32([number + 1]), "mask": np.ones(1)}
        publish(tmp_path / "org/name" / folder, tensors, shards=1 + number % 2)

    def snapshot_download(repo, revision, **patterns):
        root = tmp_path / repo / (revision or "main")
        files = [file.relative_to(root).as_posix() for file in root.rglob("*.*")]
        for name in filter_repo_objects(files, **patterns):
            (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, tmp_path / "cache" / name)
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return tmp_path / "cache"


def read(source):
    module = mapped('Tensor("w", "model"), Skip("mask")', 'params: Params = Params(under="model")')
    return module.import_weights(source, {"model": np.zeros(1, "f4")}).state["model"][0]


@pytest.mark.parametrize(
    ("ending", "folder", "value"),
    [
        ("", "", 1),
        ("/a[1]", "a[1]", 2),
        ("/a[1]/deep/", "a[1]/deep", 3),
        ("/a[1]@refs/pr/1", "a[1]", 4),
    ],
)
def test_only_the_named_folder_is_fetched(cache, ending, folder, value):
    assert read(f"hf://org/name{ending}") == value
    assert {file.parent for file in cache.rglob("*.*")} == {cache / folder}


def test_folders_that_are_not_there(cache):
    with pytest.raises(schemagen.CheckpointNotFoundError, match="org/name/absent holds no"):
        read("hf://org/name/absent")
    with pytest.raises(schemagen.UsageError, match="sub/folder"):
        read("hf://org/name/../other")
