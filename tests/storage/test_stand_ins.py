"""What looks like a damaged step, and is something else."""

import shutil

import numpy as np
import pytest
import tensorstore as ts

import schemagen
from schemagen.storage import retries
from tests.support.damage import flip_largest_chunk, names, numbered, save_steps
from tests.support.project import run
from tests.support.published import publish

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.mark.parametrize("files", ["_CHECKPOINT_METADATA", "**/d/*", "**/*.ocdbt"])
def test_git_lfs_pointers(module, tmp_path, files):
    save_steps(module, tmp_path, 1, 2)
    for file in (tmp_path / "2").glob(files):
        file.write_text(POINTER)
    with (
        module.open_manager(tmp_path, numbered(0)) as manager,
        pytest.raises(schemagen.StorageError, match="git lfs pull"),
    ):
        manager.restore_or_init()
    assert "git lfs pull" in run("verify", tmp_path).err
    assert names(tmp_path) == ["1", "2"]


def test_show_says_what_published_weights_are(tmp_path):
    folder = publish(tmp_path, {"w": np.ones(1)})
    for subject in (folder, folder / "model.safetensors", "hf://org/name"):
        assert "`import_weights`" in run("show", subject).err


def test_an_item_without_its_step_is_refused(module, tmp_path):
    save_steps(module, tmp_path / "run", 1)
    shutil.copytree(tmp_path / "run/1/state", tmp_path / "alone")
    flip_largest_chunk(tmp_path / "alone")
    with pytest.raises(schemagen.DamageError, match="Copy the whole folder"):
        module.restore(tmp_path / "alone", numbered(0))


@pytest.mark.parametrize(
    "text",
    [
        "FAILED_PRECONDITION: Failed to resolve aws_region for bucket",
        'FAILED_PRECONDITION: Error reading "a: Not enough data": Failed to resolve aws_region',
        "INVALID_ARGUMENT: Something that a later TensorStore says",
        "NOT_FOUND: Could not find the credentials file",
        "OUT_OF_RANGE: Too many open files",
    ],
)
def test_an_unknown_error_sets_no_step_aside(module, tmp_path, monkeypatch, text):
    save_steps(module, tmp_path, 1, 2)

    def fail(*arguments, **options):
        raise ValueError(text)

    monkeypatch.setattr(ts, "open", fail)
    with (
        module.open_manager(tmp_path, numbered(0)) as manager,
        pytest.raises(schemagen.StorageError),
    ):
        manager.restore_or_init()
    assert names(tmp_path) == ["1", "2"]
    assert not retries.blames_the_bytes(ValueError(text))
