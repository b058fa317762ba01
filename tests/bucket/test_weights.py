"""Published weights in a bucket, with faults."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import schemagen
from schemagen.storage.files import StoragePath, locate
from tests.support import bucket
from tests.support.bucket import control, objects
from tests.support.project import REPOSITORY
from tests.support.published import ENTRIES, contents, mapped, publish, state, tensors
from tests.support.states import assert_same_arrays, tree_leaves

SOURCE, OUT = f"{bucket.URL}/in", f"{bucket.URL}/out"
INDEX = "model.safetensors.index.json"
ONE = 'params: Params = Params(under="model")\n'


def upload(folder):
    locate(SOURCE).write({file.name: file.read_bytes() for file in folder.iterdir()})
    return folder


def download(folder):
    folder.mkdir()
    for name in locate(OUT).walk():
        (folder / name).write_bytes((locate(OUT) / name).read())
    return folder


def assert_holds(tree, seed):
    assert_same_arrays(tree_leaves(tree), tree_leaves(state(seed)))


@pytest.mark.parametrize(("shards", "max_shard_size"), [(1, "1GB"), (3, "8KB")])
def test_in_and_out_again(tmp_path, shards, max_shard_size):
    source = publish(tmp_path / "in", tensors(1), shards)
    (source / "config.json").write_text('{"layers": 12}')
    upload(source)
    restored = mapped().import_weights(SOURCE, state(2)).state
    assert_holds(restored, 1)
    mapped().export_weights(OUT, restored, like=SOURCE, max_shard_size=max_shard_size)
    assert not any(".schemagen" in name for name in objects())
    out = download(tmp_path / "out")
    assert contents(out) == contents(source)
    assert json.loads((out / "config.json").read_text()) == {"layers": 12}

    before = objects()
    with pytest.raises(schemagen.UsageError, match="already holds weights"):
        mapped().export_weights(OUT, state(2))
    with pytest.raises(schemagen.UsageError, match="is a file"):
        mapped().export_weights(f"{OUT}/config.json", state(2))
    assert objects() == before


def test_a_warm_start_a_base_and_the_commands(project):
    fields = 'head: Params = Params(under="model/conv")\nbody: Frozen = Frozen()\n'
    project.write("net.py", "from tests.support.published import state\nmake = lambda: state(2)\n")
    project.schema(fields, f'factory="net:make", mappings={{"hf": [{ENTRIES}]}}')
    project.ok("build")
    project.ok("lock")
    source = upload(publish(project.root / "in", tensors(1)))
    module, run = project.load(), f"{bucket.URL}/run"
    with module.open_manager(run, state(2)) as manager:
        manager.save(manager.restore_or_init(init_from=SOURCE).state, step=1)
    assert_holds(module.restore(run, state(3), base=f"{SOURCE}/model.safetensors").state, 1)
    assert '"embed.weight", "model/embed"' in project.ok("map", SOURCE, "--schema", "job").out
    project.ok("export", run, OUT, "--schema", "job", "--like", SOURCE)
    assert contents(download(project.root / "out")) == contents(source)


@pytest.mark.parametrize(
    ("spec", "sizes"), [(P("x"), [1024] * 4), (P(None, "x"), [4096]), (P(), [4096])]
)
def test_each_byte_is_downloaded_once_in_the_range_that_a_shard_spans(
    tmp_path, monkeypatch, spec, sizes
):
    whole = np.arange(2048, dtype="f4").reshape(64, 32)
    upload(publish(tmp_path, {"fused": whole, "other": -whole}))
    entries = 'Tensor("fused", "model/{p}", "(p r) c -> r c", p=["a", "b"]), Skip("other")'
    sharding = NamedSharding(Mesh(jax.devices()[:4], ("x",)), spec)
    half = jax.ShapeDtypeStruct((32, 32), np.float32, sharding=sharding)
    downloaded, read_range = [], StoragePath.read_range

    def measure(place, start, stop):
        downloaded.append(stop - start)
        return read_range(place, start, stop)

    monkeypatch.setattr(StoragePath, "read_range", measure)
    restored = mapped(entries, ONE).import_weights(SOURCE, {"model": {"a": half, "b": half}})
    halves = restored.state["model"]
    np.testing.assert_array_equal(np.concatenate([halves["a"], halves["b"]]), whole)
    assert downloaded == sizes * 2


def test_passing_faults_are_retried(tmp_path):
    source = upload(publish(tmp_path / "in", tensors(1)))
    control("fault", status=503, count=2, kind="read", skip=2)
    control("fault", status=503, kind="write", path="model.safetensors")
    control("fault", status=503, kind="move", path="safetensors", takes_effect=True)
    restored = mapped().import_weights(SOURCE, state(2)).state
    mapped().export_weights(OUT, restored, like=SOURCE)
    assert control("counts")["faulted"] == 4
    assert contents(download(tmp_path / "out")) == contents(source)


@pytest.mark.parametrize(("kind", "skip"), [("list", 0), ("read", 0), ("read", 3)])
def test_a_refusal_is_a_storage_error(tmp_path, kind, skip):
    upload(publish(tmp_path, tensors(1)))
    control("fault", status=403, count=1000, kind=kind, skip=skip)
    with pytest.raises(schemagen.StorageError):
        mapped().import_weights(SOURCE, state(2))
    assert control("counts")["faulted"]


def test_what_is_missing_or_damaged(tmp_path):
    with pytest.raises(schemagen.CheckpointNotFoundError):
        mapped().import_weights(SOURCE, state(2))
    with pytest.raises(schemagen.StorageError):
        mapped().import_weights(f"{bucket.SCHEME}://no-such-bucket/in", state(2))
    whole = (publish(tmp_path, tensors(1)) / "model.safetensors").read_bytes()
    for data in (whole[:-1], b""):
        locate(SOURCE).write({"model.safetensors": data})
        with pytest.raises(schemagen.DamageError, match="truncated"):
            mapped().import_weights(SOURCE, state(2))


@pytest.mark.parametrize(
    ("kind", "path"), [("write", "model-00002"), ("move", "model-00002"), ("move", INDEX)]
)
def test_a_failed_export_leaves_nothing(kind, path):
    locate(OUT).write({"notes.txt": b"mine"})
    before = objects()
    control("fault", status=403, count=1000, kind=kind, path=path)
    with pytest.raises(schemagen.StorageError):
        mapped().export_weights(OUT, state(1), max_shard_size="8KB")
    assert control("counts")["faulted"]
    assert objects() == before


@pytest.mark.slow
def test_a_killed_export_is_not_loaded_and_blocks_no_other():
    script = (
        "import sys; from tests.support.published import mapped, state;"
        "mapped().export_weights(sys.argv[1], state(1), max_shard_size='8KB')"
    )
    control("fault", status="hold", kind="move", path=INDEX)
    with subprocess.Popen([sys.executable, "-c", script, OUT], cwd=REPOSITORY) as child:
        try:
            assert bucket.await_fault(lambda: child.poll() is not None)
        finally:
            child.kill()
    control("clear")
    assert objects("out/model-00001")
    with pytest.raises(schemagen.CheckpointNotFoundError, match="has not finished"):
        mapped().import_weights(OUT, state(3))
    mapped().export_weights(OUT, state(2))
    assert objects().keys() == {"out/model.safetensors"}
    assert_holds(mapped().import_weights(OUT, state(3)).state, 2)
