"""Published weights on a disk that fails, and in files that are malformed."""

import errno
import json
import os
import shutil

import numpy as np
import pytest
from safetensors import SafetensorError, deserialize

import schemagen
from schemagen.weights.published import open_published
from tests.support.published import contents, mapped, publish, state, tensors
from tests.support.states import assert_same_arrays, files, tree_leaves

ONE = 'params: Params = Params(under="model")\n'
PAIR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def assert_imports(source, seed):
    restored = mapped().import_weights(source, state(9))
    assert_same_arrays(tree_leaves(restored.state), tree_leaves(state(seed)))


def file_with(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def import_pair(file, entries=""):
    module = mapped(f'Tensor("w", "model"), {entries}', ONE)
    return module.import_weights(file, {"model": np.zeros(2, "f4")}).state["model"].tolist()


def source_with_config(folder, dtype="float32"):
    publish(folder, tensors(1))
    (folder / "config.json").write_text(json.dumps({"dtype": dtype}))
    return folder


def test_file_urls(tmp_path):
    source = publish(tmp_path / "a b#1", tensors(1), shards=2)
    out = tmp_path / "c%20d"
    assert_imports(source.as_uri(), 1)
    with mapped().open_manager(tmp_path / "run", state(2)) as manager:
        started = manager.restore_or_init(init_from=source.as_uri())
    mapped().export_weights(out.as_uri(), started.state, like=source.as_uri())
    assert contents(out) == contents(source)


@pytest.mark.parametrize("link", ["in", "in/model.safetensors", "in/part0.safetensors"])
@pytest.mark.parametrize("points_at", ["itself", "nothing"])
def test_what_cannot_be_read_is_a_storage_error(tmp_path, link, points_at):
    source = publish(tmp_path / "models" / "in", tensors(1), shards=2 if "part" in link else 1)
    link = tmp_path / "models" / link
    link.rename(tmp_path / "moved")
    link.symlink_to(link if points_at == "itself" else tmp_path / "unmounted")
    with pytest.raises(schemagen.StorageError, match=str(source)):
        mapped().import_weights(source, state(2))
    with pytest.raises(schemagen.StorageError, match=str(source)):
        mapped().export_weights(tmp_path / "out", state(2), like=source)
    with (
        mapped().open_manager(tmp_path / "run", state(2)) as manager,
        pytest.raises(schemagen.StorageError, match=str(source)),
    ):
        manager.restore_or_init(init_from=schemagen.Base(source, mapping="hf"))


def test_places_that_take_no_export(tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "loop").symlink_to("loop")
    (tmp_path / "file").write_text("mine")
    for place, error, says in [
        (tmp_path / "links" / "loop" / "out", schemagen.StorageError, "symbolic links"),
        (tmp_path / "file", schemagen.UsageError, "is a file"),
        (tmp_path / "file" / "out", schemagen.StorageError, "Not a directory"),
        ("hf://org/name", schemagen.UsageError, "upload"),
    ]:
        with pytest.raises(error, match=says):
            mapped().export_weights(place, state(1))
    assert sorted(os.listdir(tmp_path)) == ["file", "links"]
    assert (tmp_path / "file").read_text() == "mine"


# fmt: off
MALFORMED = [
    (file_with({"w": ["F32", [2], [0, 8]]}), "'w' is malformed: it is no JSON object"),
    (file_with([PAIR]), "header is no JSON object"),
    (file_with({"w": PAIR | {"dtype": "ZZZ"}}), "dtype 'ZZZ' is unknown"),
    (file_with({"w": PAIR | {"dtype": ["F32"]}}), "is unknown"),
    (file_with({"w": PAIR | {"shape": [-2]}}), "'shape' is no list of sizes"),
    (file_with({"w": PAIR | {"shape": [2.0]}}), "'shape' is no list of sizes"),
    (file_with({"w": PAIR | {"shape": [3]}}), "does not take 8 bytes"),
    (file_with({"w": PAIR | {"shape": [2**40, 2**20]}}), "larger than any array"),
    (file_with({"w": PAIR | {"shape": [2**62] * 50_000}}), "larger than any array"),
    (file_with({"w": PAIR | {"data_offsets": [0]}}), "no pair"),
    (file_with({"w": PAIR | {"data_offsets": [8, 0]}}), "does not take -8 bytes"),
    (file_with({"w": PAIR | {"data_offsets": [80, 88]}}), "leaves a gap"),
    (file_with({"w": PAIR, "v": PAIR}), "overlaps"),
    (file_with({"w": PAIR}, bytes(4)), "its header describes"),
    (file_with({"w": PAIR}, bytes(9)), "its header describes"),
    (file_with({"\ud800": PAIR}), "malformed"),
    (file_with(b'{"w": ' + b"[" * 200_000), "no safetensors file"),
    (file_with(b'{"\xff": 1}'), "utf-8"),
    ((2**62).to_bytes(8, "little") + b"{}", "limit of 100 MiB"),
    ((99).to_bytes(8, "little") + b"{}", "ends within its header"),
]
# fmt: on


@pytest.mark.parametrize(("data", "says"), MALFORMED, ids=[says for _, says in MALFORMED])
def test_a_malformed_header(tmp_path, data, says):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(schemagen.DamageError, match=says):
        import_pair(tmp_path)


def test_a_header_with_a_changed_byte_is_judged_as_the_library_judges_it(tmp_path):
    whole = file_with({"w": PAIR}, np.float32([1, 2]).tobytes())
    file, rng = tmp_path / "model.safetensors", np.random.default_rng(0)
    for offset in range(len(whole) - 8):
        data = bytearray(whole)
        data[offset] = rng.choice(list(b' 0189"[],-'))
        file.write_bytes(data)
        try:
            deserialize(bytes(data))
        except SafetensorError:
            with pytest.raises(schemagen.DamageError):
                import_pair(file)
        else:
            assert open_published(file).forms


def test_a_long_header_with_tensors_that_are_empty_or_packed(tmp_path):
    header = {
        "__metadata__": {"notes": "x" * 100_000},
        "packed": {"dtype": "F4", "shape": [6], "data_offsets": [0, 3]},
        "w": PAIR | {"data_offsets": [3, 11]},
        "empty": {"dtype": "I8", "shape": [0, 4], "data_offsets": [3, 3]},
    }
    file = tmp_path / "model.safetensors"
    file.write_bytes(file_with(header, b"abc" + np.float32([1, 2]).tobytes()))
    assert import_pair(file, 'Skip("packed"), Skip("empty")') == [1, 2]


def test_an_export_renames_no_folder(tmp_path, monkeypatch):
    rename = os.rename

    def rename_files_only(old, new):
        if os.path.isdir(old):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        rename(old, new)

    monkeypatch.setattr(os, "rename", rename_files_only)
    mapped().export_weights(tmp_path / "a" / "out", state(1), max_shard_size="8KB")
    assert_imports(tmp_path / "a" / "out", 1)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("failing", ["config.json", "model.safetensors.index.json"])
def test_a_move_that_fails_is_undone(tmp_path, monkeypatch, failing):
    source, out, rename = source_with_config(tmp_path / "in"), tmp_path / "out", os.rename
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    before = files(tmp_path)

    def refuse_one(old, new):
        if os.path.basename(new) == failing:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        rename(old, new)

    monkeypatch.setattr(os, "rename", refuse_one)
    with pytest.raises(schemagen.StorageError, match="quota"):
        mapped().export_weights(out, state(2), like=source, max_shard_size="8KB")
    assert files(tmp_path) == before


def test_a_kill_before_any_move_leaves_no_weights_and_blocks_no_export(tmp_path, monkeypatch):
    source, out, rename = source_with_config(tmp_path / "in"), tmp_path / "out", os.rename
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    remains = []

    def copy_what_a_kill_would_leave(old, new):
        remains.append(shutil.copytree(out, tmp_path / f"remains{len(remains)}"))
        rename(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copy_what_a_kill_would_leave)
        mapped().export_weights(out, state(2), like=source, dtype="float16", max_shard_size="4KB")
    assert len(remains) > 4

    for folder in remains:
        shutil.rmtree(out)
        folder.rename(out)
        with pytest.raises(schemagen.CheckpointNotFoundError):
            mapped().import_weights(out, state(9))
        mapped().export_weights(out, state(3), like=source)
        assert_imports(out, 3)
        assert files(out).keys() == {"notes.txt", "config.json", "model.safetensors"}
        assert json.loads((out / "config.json").read_text()) == {"dtype": "float32"}
