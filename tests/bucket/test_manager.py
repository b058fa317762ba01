"""The manager in a bucket of either kind, with faults."""

import re
import signal
import subprocess
import sys
import warnings

import grain
import pytest

import schemagen
from schemagen.storage import claims
from schemagen.storage.files import locate
from tests.support import bucket, plain_orbax, processes
from tests.support.bucket import control, objects
from tests.support.damage import numbered, save_steps
from tests.support.project import REPOSITORY, load_module, run
from tests.support.states import (
    assert_same,
    assert_same_arrays,
    other_seed,
    trained,
    tree_leaves,
    with_streams_of,
)

RUN = f"{bucket.URL}/run"


def names():
    return sorted({name.split("/")[1] for name in objects("run/")} - {"_SCHEMAGEN_STATISTICS"})


def manager_of(module, directory=RUN, **options):
    return module.open_manager(directory, lambda: numbered(0), **options)


def resume(module, directory=RUN):
    with manager_of(module, directory) as manager:
        return manager.restore_or_init()


def test_a_run_resumes_keeps_and_opens_with_orbax(any_layout, tmp_path):
    def make_data():
        return iter(grain.MapDataset.range(9).to_iter_dataset())

    data = make_data()
    with (
        pytest.raises(schemagen.Preempted),
        any_layout.open_manager(RUN, other_seed, keep=2, every=100) as manager,
    ):
        assert manager.restore_or_init().path is None
        for step in (1, 2, 3):
            next(data)
            signal.raise_signal(signal.SIGTERM) if step == 3 else None
            assert manager.save(trained(step), force=step < 3, extras={"data": data})
        assert manager.preempted and manager.latest_step() == 3
    restored = any_layout.restore(RUN, other_seed, extras={"data": make_data()})
    assert (str(restored.path), next(restored.extras["data"]), names()) == (
        f"{RUN}/3",
        3,
        ["2", "3"],
    )
    assert_same(restored.state, trained(3))
    assert run("verify", RUN).code == run("show", RUN).code == 0
    if bucket.IS_S3:  # Orbax cannot open S3, but it opens a downloaded step.
        step = tmp_path / "3"
        locate(step).write(
            {x: (locate(restored.path) / x).read() for x in locate(restored.path).walk()}
        )
    else:
        step = restored.path
    item = "state" if "run/3/state/_METADATA" in objects() else "items"
    assert tree_leaves(plain_orbax.read_tree(f"{step}/{item}"))["step"] == 3


def test_a_compressed_step(module):
    module.save(RUN, numbered(1), step=1, compress=True)
    assert_same(module.restore(RUN, numbered(0)).state, numbered(1))


def test_a_step_that_another_process_wrote_is_seen_and_kept(module):
    with manager_of(module) as manager:
        manager.restore_or_init()
        save_steps(module, RUN, 1)
        before = objects()
        with pytest.raises(schemagen.StepError, match="exists already"):
            manager.save(numbered(7), step=1)
        assert (manager.latest_step(), objects()) == (1, before)


@pytest.mark.parametrize("second_resumes", [False, True])
@pytest.mark.floors
def test_of_two_writers_one_wins(module, monkeypatch, second_resumes):
    save_steps(module, RUN, 0)
    with manager_of(module) as first, manager_of(module) as second:
        control("fault", status="hold", kind="write", path="ocdbt.process_0")
        first.save(numbered(1), step=1)
        assert bucket.await_fault()
        if second_resumes:  # On another machine, it takes the first writer for dead.
            monkeypatch.setattr(claims.Claim, "is_from_here", False)
            second.restore_or_init()
            second.save(numbered(2), step=1)
            second.wait()
            control("clear")
            with pytest.raises(schemagen.StepError, match=r"taken .* over"):
                first.wait()
        else:
            before = objects()
            with pytest.raises(schemagen.StepError, match="unfinished"):
                second.save(numbered(2), step=1)
            assert objects() == before
            control("clear")
    assert_same(module.restore(RUN, numbered(0)).state, numbered(2 if second_resumes else 1))


@pytest.mark.parametrize("status", [401, 403, 429, 503])
@pytest.mark.parametrize(("kind", "path"), [("list", ""), ("read", ""), ("read", "/d/")])
def test_a_lasting_fault_is_an_error_and_nothing_moves(module, status, kind, path):
    save_steps(module, RUN, 1, 2)
    before = objects()
    control("fault", status=status, count=10**6, kind=kind, path=path)
    with pytest.raises(schemagen.StorageError):
        resume(module)
    control("clear")
    assert objects() == before


@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_a_burst_passes_or_is_an_error_and_nothing_moves(module, status):
    save_steps(module, RUN, 1, 2)
    before = objects()
    control("fault", status=status, count=3, kind="read", path="/d/")
    try:
        assert_same(resume(module).state, numbered(2))
    except schemagen.StorageError:
        assert status == 404
    assert control("counts")["faulted"] > 0 and objects() == before


def test_a_missing_bucket_or_package_is_no_empty_run(module):
    with pytest.raises(schemagen.StorageError, match=r"404|NoSuchBucket"):
        resume(module, f"{bucket.SCHEME}://missing/run")
    imported, package = (
        ("boto3", "boto3") if bucket.IS_S3 else ("google.cloud.storage", "google-cloud-storage")
    )
    script = f"import sys; from schemagen.cli import main; sys.modules['{imported}'] = None; sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", script, "verify", RUN], capture_output=True, text=True
    )
    assert (result.returncode, package in result.stderr) == (3, True)


@pytest.mark.parametrize("lost", [False, True])
@pytest.mark.floors
def test_a_damaged_step_is_set_aside_whole(module, lost):
    save_steps(module, RUN, 1, 2)
    step = locate(f"{RUN}/2")
    largest, file = max(
        ((x, f) for x, f in step.walk().items() if "/d/" in x), key=lambda x: x[1].size
    )
    (step / largest).remove() if lost else step.write({largest: bytes(file.size)})
    before = {name.removeprefix("run/2/") for name in objects("run/2/")}
    with manager_of(module) as manager:
        with pytest.warns(schemagen.SchemagenWarning, match="set aside as 2.damaged"):
            assert_same(manager.restore_or_init().state, numbered(1))
        assert not [line for line in control("requests") if "copyTo" in line or "rewriteTo" in line]
        manager.save(numbered(2), step=2)
    assert {name.removeprefix("run/2.damaged/") for name in objects("run/2.damaged/")} == before
    assert_same(resume(module).state, numbered(2))


@pytest.mark.parametrize("resumes", [True, False])
def test_a_writer_that_was_killed_before_its_first_marker_blocks_nothing(module, resumes):
    control("fault", status="hold", kind="write", path="run/1/commit_success")
    with processes.start("save_forever", RUN, False, stdout=subprocess.PIPE) as process:
        assert bucket.await_fault(lambda: process.poll() is not None)
        process.kill()
    control("clear")
    if resumes:
        with pytest.warns(schemagen.SchemagenWarning, match="Initialised"):
            assert resume(module).step == 0
        assert resume(module).step == 0
    module.save(RUN, numbered(5), step=1)
    assert_same(resume(module).state, numbered(5))


def test_a_save_that_failed_can_be_made_again(module):
    with manager_of(module) as manager:
        manager.save(numbered(1), step=1)
        control("fault", status=403, count=10**6)
        with pytest.raises(schemagen.StorageError):
            manager.wait()
        control("clear")
        assert manager.save(numbered(1), step=1)
    assert_same(resume(module).state, numbered(1))


def test_a_save_costs_the_same_requests_in_a_long_run(module):
    def requests(run, steps):
        save_steps(module, run, 1)
        for step in range(2, steps + 1):
            locate(f"{run}/{step}").write(
                {
                    x: locate(f"{run}/1/{x}").read()
                    for x in ("_CHECKPOINT_METADATA", "commit_success.txt")
                }
            )
        with manager_of(module, run, keep=steps) as manager:
            control("reset")
            manager.save(numbered(0), step=steps + 1)
        return control("counts")["total"]

    assert requests(f"{bucket.URL}/long", 100) <= requests(f"{bucket.URL}/short", 5) + 1


def test_a_long_run_is_listed_in_one_request_and_shows_a_second_writer(module):
    locate(RUN).write({f"{step}/commit_success.txt": b"x" for step in range(5000, 5260)})
    with manager_of(module, RUN) as manager:
        for step in (5260, 5261):
            control("reset")
            manager.save(numbered(1), step=step)
            manager.wait()
        listings = [line for line in control("requests") if re.search("prefix=run/(&|$)", line)]
        assert len(listings) == 2  # One before the step is claimed, and one before its commit.
        module.save(RUN, numbered(2), step=10000)  # As text, it sorts before them all.
        with pytest.raises(schemagen.StepError, match=r"below the latest checkpoint .* 10000"):
            manager.save(numbered(3), step=5262)


@pytest.mark.parametrize("name", ["flax_msgpack", "orbax_aggregated", "orbax_step_prefix"])
def test_an_older_run_that_was_copied_to_a_bucket(module, name):
    older = REPOSITORY / "tests/fixtures/checkpoints/older"
    source, build = older / name / "run", load_module(older / "models.py").build
    locate(RUN).write(
        {str(x.relative_to(source)): x.read_bytes() for x in source.rglob("*") if x.is_file()}
    )
    with module.open_manager(RUN, build) as manager:
        states = manager.restore_or_init().state, module.restore(source, build).state
    assert_same_arrays(*map(tree_leaves, states))


def test_two_hosts():
    assert processes.run_hosts("lives", RUN, 3) == [2, 2]
    assert names() == ["3"]


def test_a_sample_of_the_fault_sweep():
    command = [sys.executable, "-m", "tests.support.sweep", "bucket", "30"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert all(word in result.stdout for word in ("StorageError", "killed"))


@pytest.mark.floors
def test_a_whole_life(module):
    save_steps(module, f"{bucket.URL}/start", 7)
    with manager_of(module, keep_every=4, keep_best=schemagen.Best("loss")) as manager:
        started = manager.restore_or_init(init_from=f"{bucket.URL}/start").state
        assert_same(started, with_streams_of(numbered(0), numbered(7)))
        for step in range(1, 7):
            manager.save(numbered(step), step=step, metrics={"loss": abs(step - 2)})
        manager.wait()
        assert (
            [x.step for x in schemagen.steps(RUN)]
            == list(schemagen.follow(RUN, timeout=0))
            == [2, 4, 6]
        )
        assert_same(manager.rollback(schemagen.Best("loss")).state, numbered(2))
        manager.save(numbered(9), step=4)
    assert names() == ["2", "4", "4.rolled-back", "6.rolled-back"]
    assert (schemagen.load(RUN)["model/big"] == numbered(9)["model"].big[...]).all()
    assert_same(module.restore(f"{RUN}/4.rolled-back", numbered(0)).state, numbered(4))
    assert (run("diff", f"{RUN}/2", RUN).code, "Set aside: 4.r" in run("show", RUN).out) == (
        1,
        True,
    )


@pytest.mark.parametrize("moves", [0, 3, 14])
def test_a_rollback_that_is_cut_short_loses_nothing(module, moves):
    save_steps(module, RUN, 1, 2, 3)
    control("fault", status=403, count=10**6, kind="move", skip=moves)
    assert run("rollback", RUN, 1).code == 3
    control("clear")
    with warnings.catch_warnings(action="ignore"), manager_of(module) as manager:
        assert manager.restore_or_init().step in (1, 3)
        assert_same(manager.rollback(1).state, numbered(1))
    for step in (2, 3):
        assert_same(module.restore(f"{RUN}/{step}.rolled-back", numbered(0)).state, numbered(step))
