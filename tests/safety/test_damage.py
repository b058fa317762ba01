"""Damage is an error or a fallback, and never a wrong value."""

import contextlib
import io
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import schemagen
from schemagen.cli import main
from schemagen.runtime.arrays import checksums, regions
from schemagen.runtime.save import snapshot
from schemagen.runtime.store.readers.orbax import OrbaxReader
from tests.safety.damage import file_campaign, flip_campaign, flip_largest_file, numbered
from tests.support.project import generate, run
from tests.support.states import Bag, assert_same, files, make_state, trained


def save_steps(module, directory, *steps):
    for step in steps:
        module.save(directory, numbered(step), step=step)


def names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("compress", [False, True])
def test_flipped_bytes(tmp_path, compress):
    assert flip_campaign(tmp_path, 40, compress)["DamageError"] >= 20


def test_each_file_deleted_or_truncated(tmp_path):
    assert file_campaign(tmp_path).keys() == {"exact", "DamageError"}


def test_restore_names_the_leaf_and_substitutes_nothing(module, tmp_path):
    save_steps(module, tmp_path, 1, 2)
    flip_largest_file(tmp_path / "2")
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
    "flipped": flip_largest_file,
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
        with pytest.raises(schemagen.StepError, match="unfinished"):
            manager.save(numbered(3), step=3)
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


@pytest.mark.parametrize("as_on_an_accelerator", [False, True])
def test_the_state_may_change_once_save_returns(
    module, tmp_path, monkeypatch, as_on_an_accelerator
):
    buffer = regions.empty((1 << 22,), np.dtype("float32"))
    buffer[:] = 1
    aliased = jax.device_put(buffer.copy() + 0 if as_on_an_accelerator else buffer)
    model = Bag(
        aliased=nnx.Param(aliased),
        host=nnx.Variable(np.ones(1 << 20)),
        donated=nnx.Param(jnp.ones(1 << 22)),
    )
    if as_on_an_accelerator:
        monkeypatch.setattr(snapshot, "is_on_accelerator", lambda x: isinstance(x, jax.Array))
    target = {"model": nnx.clone(model)}
    with module.open_manager(tmp_path, target) as manager:
        manager.save({"model": model}, step=1)
        buffer[:] = 2
        model.host.get_value()[:] = 2
        jax.jit(lambda x: x + 1, donate_argnums=0)(model.donated.get_value()).block_until_ready()
        restored = manager.restore().state["model"]
    assert all(
        (x.get_value() == 1).all() for x in (restored.aliased, restored.host, restored.donated)
    )


def test_the_save_function_lets_go_of_the_memory_that_it_shared(module, tmp_path):
    weights = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    model = Bag(donated=nnx.Param(jnp.asarray(weights) * 1), strided=nnx.Variable(weights.T[::2]))
    expected = {"model": jax.tree.map(np.array, model)}
    module.save(tmp_path, {"model": model}, step=1)
    jax.jit(lambda x: x + 1, donate_argnums=0)(model.donated.get_value()).block_until_ready()
    assert model.donated.get_value().is_deleted()
    weights[:] = 0
    assert_same(module.restore(tmp_path, jax.tree.map(np.zeros_like, expected)).state, expected)


@given(
    st.data(),
    st.lists(st.integers(1, 6), max_size=3).map(tuple),
    st.sampled_from(["u1", "u2", "u4", "u8"]),
)
def test_a_checksum_is_its_formula_under_any_sharding(data, shape, dtype):
    array = np.asarray(np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype))
    cells = [()]
    for size in shape:
        cuts = sorted({0, size, *data.draw(st.lists(st.integers(0, size), max_size=2))})
        cells = [(*region, bounds) for region in cells for bounds in itertools.pairwise(cuts)]
    pieces = {region: array[regions.to_index(region)] for region in cells}
    assert checksums.total([checksums.partial_sums(pieces, shape)]) == by_formula(array)


def by_formula(array):
    total = 0
    for word in reversed(array.reshape(-1).view(f"u{min(array.itemsize, 4)}").tolist()):
        total = (total + word) * 0x9E3779B97F4A7C15 % 2**64
    return total


def test_a_checksum_spans_blocks_and_depends_on_position():
    array = np.random.default_rng(0).integers(0, 2**32, (3, 150_001), np.uint32)
    halves = {
        ((0, 3), bounds): array[:, slice(*bounds)] for bounds in ((0, 70_000), (70_000, 150_001))
    }
    assert checksums.total([checksums.partial_sums(halves, array.shape)]) == by_formula(array)
    whole = regions.whole(array.shape)
    sums = {
        checksums.partial_sum(x, whole, array.shape)
        for x in (array, array[::-1], array ^ np.uint32(2**31))
    }
    assert len(sums) == 3


def test_verify_checks_a_run_and_changes_nothing(module, project):
    directory = project.root / "run"
    save_steps(module, directory, 1, 2, 3)
    assert project.ok("verify", "run").out.count("5 leaves match their checksums") == 3
    flip_largest_file(directory / "1")
    (directory / "2/_CHECKPOINT_METADATA").write_text("")
    (directory / "4").mkdir()
    before = files(directory)
    findings = [(f["path"], f["rule"]) for f in project.findings("verify", "run")]
    assert sorted(findings) == [
        ("run/1", "damaged"),
        ("run/2", "damaged"),
        ("run/4", "unfinished-step"),
    ]
    assert "model/big does not match" in run("verify", "run/1").out
    assert [run("verify", name).code for name in ("run", "run/3", "nowhere")] == [1, 0, 3]
    assert files(directory) == before


def test_verify_reads_a_large_array_in_chunks_and_shows_progress(module, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    module.save(tmp_path, numbered(1, size=1 << 25), step=1)
    sizes, read = [], OrbaxReader.read
    monkeypatch.setattr(
        OrbaxReader, "read", lambda *a: sizes.extend(x.nbytes for x in read(*a)) or read(*a)
    )
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stderr(Terminal()) as terminal:
        assert main(["verify", str(tmp_path)]) == 0
    assert max(sizes) <= 2**25 and sum(sizes) > 2**27
    assert "100%" in terminal.getvalue()


def test_verify_prints_the_plan_against_a_lock(project):
    state = trained()
    state["model"].count = state["model"].seen
    del state["model"].seen
    generate().save("run", state)
    factory = f'factory="{make_state.__module__}:make_state"'
    project.schema(options=factory)
    project.ok("lock")
    assert project.rules("verify", "run", "--schema", "job") == {"does-not-restore"}
    project.schema(
        options=factory + ', version=2, migrations={2: [Rename("model/count", "model/seen")]}'
    )
    assert "migrate 1 leaf:\n  model/seen" in project.ok("verify", "run", "--schema", "job").out
