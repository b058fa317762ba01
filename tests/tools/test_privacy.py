"""An output names no local path, and has no more readers than its sources."""

import os
import stat

import numpy as np
import pytest

import schemagen
from tests.support.history import assert_holds, job, state
from tests.support.published import mapped, publish


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("with_config", [False, True])
def test_no_local_path(tmp_path, with_config):
    home = tmp_path / "home/someone"
    job().save(home / "base", state(a=1), step=70)
    for number in (1, 2):
        config = {
            "data": f"{home}/data{number}",
            "flags": f"--out={home}/x",
            "bucket": "gs://b/x",
            "end": "</s>",
        }
        with job("a").open_manager(home / "run", state(), config=config) as manager:
            manager.restore_or_init(base=home / "base", accept=["data"])
            manager.save(state(a=1, b=number), step=number)
    copied = schemagen.copy(
        home / "run", tmp_path / "out/copy", base=home / "base", with_config=with_config
    )
    schemagen.average(home / "run", tmp_path / "out/mean", last=2, with_config=with_config)
    written = b"".join(
        file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()
    )
    assert b"someone" not in written and str(tmp_path).encode() not in written
    assert (copied.config["bucket"] == "gs://b/x") == (b"</s>" in written) == with_config
    changed = config | {"bucket": "gs://b/y"}
    with (
        job("a").open_manager(tmp_path / "out/copy", state(), config=changed) as manager,
        pytest.raises(schemagen.ConfigError, match="bucket: "),
    ):
        manager.restore_or_init()
    with job("a").open_manager(tmp_path / "out/copy", state(), config=config) as manager:
        assert_holds(manager.restore_or_init().state, a=1, b=2)


@pytest.mark.parametrize(
    ("private", "mode", "expected"),
    [
        ("run", 0o755, {0o755, 0o644}),
        ("run", 0o700, {0o700, 0o600}),
        ("run", 0o750, {0o750, 0o640}),
        ("run/2/_CHECKPOINT_METADATA", 0o600, {0o700, 0o600}),
        ("run/1", 0o700, {0o700, 0o600}),
    ],
)
def test_a_copy_and_an_average_have_no_more_readers(tmp_path, private, mode, expected):
    job().save(tmp_path / "run", state(a=1), step=1)
    job("a").save(tmp_path / "run", state(a=1), step=2)
    (tmp_path / private).chmod(mode)
    schemagen.copy(tmp_path / "run", tmp_path / "copy")
    schemagen.average(tmp_path / "run", tmp_path / "mean", last=1)
    assert modes(tmp_path / "copy/2") == modes(tmp_path / "mean/2") == expected


def test_an_export_has_no_more_readers(tmp_path):
    source = publish(tmp_path / "in", {"w": np.ones(2, "f4")})
    for name, mode in {
        "model.safetensors": 0o644,
        "config.json": 0o644,
        "vocab.txt": 0o600,
    }.items():
        (source / name).touch()
        (source / name).chmod(mode)
    module = mapped('Tensor("w", "model")')
    module.export_weights(tmp_path / "out", {"model": np.zeros(2, "f4")}, like=source)
    assert modes(tmp_path / "out/vocab.txt") == {0o600}
    assert (
        modes(tmp_path / "out/config.json") == modes(tmp_path / "out/model.safetensors") == {0o644}
    )
    source.chmod(0o700)
    module.export_weights(tmp_path / "private", {"model": np.zeros(2, "f4")}, like=source)
    assert modes(tmp_path / "private/model.safetensors") == {0o600}


def test_the_command_exports_a_private_run_privately(project):
    project.schema(
        'params: Params = Params(under="model")', 'mappings={"hf": [Tensor("w", "model")]}'
    )
    project.ok("build")
    project.load().save("run", {"model": np.ones(2, "f4")}, step=1)
    (project.root / "run").chmod(0o700)
    project.ok("export", "run", "out", "--schema", "job")
    assert modes(project.root / "out/model.safetensors") == {0o600}
