"""Each save's statistics: their values, how long they last, and that no save depends on them."""

import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import schemagen
from schemagen.checkpoint import statistics_log
from schemagen.history.lineage import Lineage
from schemagen.storage.files import locate
from tests.support import damage, history, plain_orbax
from tests.support.project import REPOSITORY, generate, run

LOG = "_SCHEMAGEN_STATISTICS"


def in_float64(array):
    wide = np.asarray(array).astype(np.float64)
    finite = np.abs(wide[np.isfinite(wide)])
    numbers = np.sqrt(np.mean(finite**2)), finite.max(), wide.size - finite.size
    return pytest.approx(numbers, rel=2e-6)


def of_seeds(folder):
    """For each step, the seed that its leaf `a` has the statistics of."""
    seeds = {float(np.abs(history.values(seed)).max()): seed for seed in range(200)}
    return {step: seeds[x["a"].max_abs] for step, x in schemagen.statistics(folder).items()}


def train(folder, seeds, **options):
    with history.job().open_manager(folder, history.state, **options) as manager:
        start = manager.restore_or_init().number
        for step, seed in enumerate(seeds, start + 1):
            manager.save(history.state(a=seed), step=step)


@pytest.mark.four_devices
@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "y"), P("y", "x"), P(("x", "y"))])
@pytest.mark.parametrize("host_memory", [None, 3000])
def test_any_sharding_gives_the_statistics_of_the_whole(tmp_path, spec, host_memory):
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), ("x", "y")), spec)
    values = np.random.default_rng(0).standard_normal((32, 16)) * np.arange(1, 33)[:, None]
    values[3, 3], values[30, 12] = np.nan, -np.inf
    names = ("float32", "bfloat16", "float16", "float8_e5m2")
    floats = {name: jax.device_put(values.astype(jnp.dtype(name)), sharding) for name in names}
    state = {"x": floats | {"wide": values, "number": 2.5, "count": jnp.arange(4)}}
    job = generate('x: Aux = Aux(under="x")')
    with job.open_manager(tmp_path, state, host_memory=host_memory) as manager:
        manager.save(state, step=1)
    del state["x"]["count"]
    expected = {f"x/{name}": in_float64(array) for name, array in state["x"].items()}
    assert schemagen.statistics(tmp_path) == {1: expected}


def test_they_outlive_their_checkpoints_and_need_no_array(tmp_path):
    train(tmp_path, [11, 12, 13], keep=1)
    train(tmp_path, [14], keep=1)
    shutil.rmtree(tmp_path / "4/state/ocdbt.process_0")
    assert damage.names(tmp_path) == ["4"]
    assert of_seeds(tmp_path) == {1: 11, 2: 12, 3: 13, 4: 14}


def test_they_follow_the_present_branch(tmp_path):
    train(tmp_path, [11, 12, 13, 14, 15])
    assert run("rollback", tmp_path, 2).code == 0
    assert of_seeds(tmp_path) == {1: 11, 2: 12}
    history.job().save(tmp_path, history.state(a=27), step=7)
    assert of_seeds(tmp_path) == {1: 11, 2: 12, 7: 27}


def test_a_new_run_in_an_emptied_folder_has_only_its_own(tmp_path):
    train(tmp_path, [11, 12, 13])
    for step in "123":
        shutil.rmtree(tmp_path / step)
    with pytest.raises(schemagen.CheckpointNotFoundError, match="is empty"):
        schemagen.statistics(tmp_path)
    history.job().save(tmp_path, history.state(a=25), step=5)
    assert of_seeds(tmp_path) == {5: 25}


def test_under_selects_leaves(tmp_path):
    train(tmp_path, [11])
    assert list(schemagen.statistics(tmp_path, under=["c", "a"])[1]) == ["a", "c"]
    with pytest.raises(schemagen.UsageError, match="No floating leaf was saved under 'd'"):
        schemagen.statistics(tmp_path, under="d")


def cut(file):
    file.write_bytes(file.read_bytes()[:-3])


def make_a_folder(file):
    file.unlink()
    file.mkdir()


@pytest.mark.parametrize(
    "harm", [cut, make_a_folder, lambda file: damage.flip(file, 40), lambda file: file.unlink()]
)
def test_a_damaged_file_stops_nothing_and_is_computed_again(tmp_path, harm):
    train(tmp_path, [11, 12, 13], keep=2)
    for file in list((tmp_path / LOG).iterdir()):
        harm(file)
    train(tmp_path, [14], keep=2)
    assert of_seeds(tmp_path) == {3: 13, 4: 14}


def test_a_log_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / LOG).write_text("no folder")
    train(tmp_path, [11, 12])
    assert of_seeds(tmp_path) == {1: 11, 2: 12}


def test_they_are_as_private_as_the_checkpoints(tmp_path):
    train(tmp_path, [11])
    (tmp_path / "1").chmod(0o700)
    train(tmp_path, [12])
    assert (tmp_path / LOG).stat().st_mode & 0o777 == 0o700


def test_those_of_another_writer_are_computed(tmp_path):
    train(tmp_path, [11])
    plain_orbax.save(tmp_path, 2, state=history.job().to_checkpoint(history.state(a=12)))
    train(tmp_path, [13])
    assert of_seeds(tmp_path) == {1: 11, 2: 12, 3: 13}


def test_those_of_an_older_release_are_computed():
    for folder in (REPOSITORY / "tests/release/stored/0.4.0/checkpoints").iterdir():
        step, leaves = list(schemagen.statistics(folder).items())[-1]
        arrays = schemagen.load(folder, step=step)
        assert leaves and leaves == {path: in_float64(arrays[path]) for path in leaves}


def test_a_long_run_has_a_small_log_with_its_start_and_its_end():
    files = {statistics_log.file_name(ordinal): ordinal for ordinal in range(10_000)}
    kept = sorted(files.values())
    assert kept[0] == 0 and kept[-1024:] == list(range(10_000 - 1024, 10_000))
    assert max(np.diff(kept)) <= 64
    assert len(files) < 1500


def test_ten_thousand_saves_of_a_thousand_leaves_fit_in_50_megabytes(tmp_path):
    random = np.random.default_rng(0)
    rows = np.zeros(1000, statistics_log.ROW)
    rows["rms"], rows["max_abs"] = random.random((2, 1000))
    rows["bits"] = random.integers(2**32, size=1000)
    paths = tuple(f"model/decoder/layers/{n // 9}/attention/{n * 7919}/kernel" for n in range(1000))
    lineage = replace(Lineage(), ordinal=0)
    saved = statistics_log.StepStatistics(1, lineage, {"loss": 1.5}, paths, rows)
    statistics_log.write(locate(tmp_path / "1"), saved)
    assert 1500 * (tmp_path / LOG / "first").stat().st_size < 50e6
