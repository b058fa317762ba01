"""Damage is an error or a fallback, and never a wrong value."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import orbax.checkpoint as ocp
import pytest

import schemagen
from tests.support.damage import (
    file_campaign,
    flip,
    flip_campaign,
    flip_largest_chunk,
    judge,
    names,
    numbered,
    save_steps,
    two_steps,
)
from tests.support.states import assert_same, files


@pytest.mark.parametrize("compress", [False, True])
def test_flipped_bytes(tmp_path, compress):
    assert flip_campaign(tmp_path, 40, compress)["DamageError"] >= 20


def test_each_file_deleted_or_truncated(tmp_path):
    assert file_campaign(tmp_path).keys() == {"exact", "DamageError"}


def test_restore_names_the_leaf_and_substitutes_nothing(module, tmp_path):
    save_steps(module, tmp_path, 1, 2)
    flip_largest_chunk(tmp_path / "2")
    before, target = files(tmp_path), numbered(0)
    with module.open_manager(tmp_path, target) as manager:
        for restore in (manager.restore, lambda: module.restore(tmp_path, target)):
            with pytest.raises(
                schemagen.DamageError, match="model/big does not match its checksum"
            ):
                restore()
    assert files(tmp_path) == before
    assert_same(target, numbered(0))


HARMS = {
    "flipped": flip_largest_chunk,
    "no manifest": lambda step: (step / "_CHECKPOINT_METADATA").unlink(),
    "empty manifest": lambda step: (step / "_CHECKPOINT_METADATA").write_text("{}"),
    "no item": lambda step: shutil.rmtree(step / "state"),
    "emptied": lambda step: (shutil.rmtree(step), step.mkdir()),
}


@pytest.mark.parametrize("harm", HARMS)
def test_restore_or_init_falls_back_sets_aside_and_saves_again(module, tmp_path, harm):
    save_steps(module, tmp_path, 1, 2, 3)
    HARMS[harm](tmp_path / "3")
    damaged = files(tmp_path / "3")
    with module.open_manager(tmp_path, lambda: numbered(0), keep=1) as manager:
        with pytest.warns(schemagen.SchemagenWarning, match="set aside as 3.damaged") as caught:
            restored = manager.restore_or_init()
        assert (restored.step, len(caught)) == (2, 1)
        assert_same(restored.state, numbered(2))
        assert manager.save(numbered(3), step=3)
    assert (names(tmp_path), files(tmp_path / "3.damaged")) == (["3", "3.damaged"], damaged)
    with ocp.CheckpointManager(tmp_path) as plain:
        assert plain.all_steps() == [3]


@pytest.mark.parametrize("harm", sorted(HARMS.keys() - {"emptied"}))
def test_it_never_initialises_over_damaged_steps(module, tmp_path, harm):
    save_steps(module, tmp_path, 1, 2)
    for step in "12":
        HARMS[harm](tmp_path / step)
    before = files(tmp_path)
    with (
        module.open_manager(tmp_path, numbered(0)) as manager,
        pytest.raises(schemagen.DamageError),
    ):
        manager.restore_or_init()
    assert files(tmp_path) == before


def test_it_never_falls_back_from_a_mismatch(module, tmp_path):
    save_steps(module, tmp_path, 1)
    module.save(tmp_path, numbered(2, size=5), step=2)
    with (
        module.open_manager(tmp_path, numbered(0)) as manager,
        pytest.raises(schemagen.MismatchError),
    ):
        manager.restore_or_init()
    assert names(tmp_path) == ["1", "2"]


def test_an_empty_folder_is_no_step(module, tmp_path):
    save_steps(module, tmp_path, 1)
    (tmp_path / "99").mkdir()
    with module.open_manager(tmp_path, numbered(0)) as manager:
        assert manager.latest_step() == manager.restore().step == 1
        assert manager.save(numbered(99), step=99)


def test_the_commit_file_protocol(module, tmp_path):
    with module.open_manager(tmp_path, numbered(0), commit_file=True, keep=2) as manager:
        for step in (1, 2, 3):
            manager.save(numbered(step), step=step)
    mode = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    with ocp.CheckpointManager(
        tmp_path, options=ocp.CheckpointManagerOptions(atomicity_options=mode)
    ) as plain:
        assert plain.all_steps() == [2, 3]
    (tmp_path / "3/commit_success.txt").unlink()
    with module.open_manager(tmp_path, numbered(0), commit_file=True) as manager:
        assert manager.latest_step() == 2
        with pytest.warns(schemagen.SchemagenWarning, match="never committed"):
            assert_same(manager.restore_or_init().state, numbered(2))
        assert manager.save(numbered(3), step=3)


def test_a_first_save_that_was_cut_short_is_no_checkpoint(module, tmp_path):
    (tmp_path / "1/state").mkdir(parents=True)
    with module.open_manager(tmp_path, lambda: numbered(0), commit_file=True) as manager:
        with pytest.warns(schemagen.SchemagenWarning, match="Initialised"):
            assert manager.restore_or_init().path is None
        assert manager.save(numbered(1), step=1)


@pytest.mark.parametrize("commit_file", [False, True])
def test_of_two_writers_exactly_one_commits(module, tmp_path, commit_file):
    managers = {
        n: module.open_manager(tmp_path, numbered(0), commit_file=commit_file) for n in (1, 2)
    }

    def write(number, step):
        with contextlib.suppress(schemagen.StepError):
            managers[number].save(numbered(number), step=step)
            managers[number].wait()
            return number
        return 0

    with ThreadPoolExecutor(2) as pool, managers[1], managers[2]:
        for step in range(8):
            (winner,) = filter(None, pool.map(write, managers, [step] * 2))
            assert_same(module.restore(tmp_path, numbered(0), step=step).state, numbered(winner))
    assert names(tmp_path) == list("01234567")


def test_an_index_that_cannot_be_decompressed_is_damage(tmp_path):
    two_steps(tmp_path, False)
    (node,), verdicts = (tmp_path / "2/state/d").iterdir(), set()
    for offset in range(14, node.stat().st_size, 11):
        flip(node, offset)
        verdicts.add(judge(tmp_path))
        flip(node, offset)
    assert verdicts == {"DamageError"}
