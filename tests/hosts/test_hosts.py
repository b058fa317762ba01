"""Two real processes with two devices each."""

import os
import shutil

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

import schemagen
from tests.support import damage
from tests.support.processes import run_hosts
from tests.support.project import REPOSITORY, run
from tests.support.states import Bag, assert_same

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiers(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiers") / "first"
    assert run_hosts("emergency_first_life", root) == [6, 6]
    found = sorted(f"{tier.name}/{name}" for tier in root.iterdir() for name in damage.names(tier))
    assert found == ["local1/6", "run/4"]
    return root


@pytest.mark.floors
def test_the_emergency_tier_resumes_bit_for_bit(tiers):
    first, second = run_hosts("emergency_second_life", tiers)

    def resumed(step, warnings=0):
        return {"step": step, "exact": True, "warnings": warnings, "latest": 8}

    assert (
        first
        == second
        == {
            "orbax 4": True,
            "orbax 6": True,
            "intact": resumed(6),
            "wiped": resumed(4),
            "flipped": resumed(4, warnings=1),
            "manifest": resumed(4, warnings=1),
            "swapped": resumed(6),
            "only local": resumed(0, warnings=1) | {"exact": False},  # The run is a new one.
        }
    )
    assert (tiers.with_name("flipped") / "local1/6.damaged/state").is_dir()
    assert run("verify", tiers / "local1").code == run("verify", tiers / "run").code == 0


def test_the_emergency_tier_with_changes_and_failures(tiers, tmp_path):
    root = shutil.copytree(tiers, tmp_path / "first")
    for host, results in enumerate(run_hosts("emergency_changes", root)):
        for name in ("mismatch", "one-sided mismatch"):
            assert (
                results[name].startswith("MismatchError") and "model/stem/kernel" in results[name]
            )
        assert results["migrated"] == {
            "count": 48,
            "tokens": 6_000_000_000,
            "extras": {"host": host},
        }
        assert "It is full." in results["failed device"]
        assert results["made durable"] and (root / "run/7").is_dir()
        assert results["no aux"] == {"tier": f"local{host}", "exact": True, "initialized": True}
        assert results["failed write"].startswith("StorageError")
        assert results["after failure"] == {"latest before": None, "saved": True, "latest after": 1}


def test_edits_stay_applied_after_a_resume_from_a_local_copy(tiers, tmp_path):
    root = shutil.copytree(tiers, tmp_path / "first")
    for host, results in enumerate(run_hosts("edits_after_a_local_resume", root)):
        assert results == {"tiers": [f"local{host}", "run"], "exact": True}


def test_local_saves_go_on_while_the_persistent_one_is_held(tmp_path):
    for host, results in enumerate(run_hosts("slow_persistent_tier", tmp_path)):
        assert results == {
            "local while held": True,
            "persistent while held": [],
            "first before second": True,
            "exact": [True, True],
            "failure": "StepError",
            "after failure": [12, [4, 8]],
            "saved again": [12, [4, 8, 12]],
            "announced": [4, 8, 12] if host == 0 else [],
            "made durable": [True, [4, 8, 12]],
            "missed": [True],
            "made up for": [True, [4, 8, 12, 18]],
            "behind the local tier": ["StepError", [4, 8, 12, 18]],
            "heard after Ctrl-C": [True, True],
        }


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    return root, run_hosts("hosts_save_and_fail", root)


@pytest.mark.floors
def test_two_hosts_save_and_one_restores_on_another_mesh(shared, module):
    def make(seed, spec=None):
        table = np.random.default_rng(seed).standard_normal((64, 64), np.float32)
        return {
            "model": Bag(
                table=nnx.Param(jnp.asarray(table), out_sharding=spec), rngs=nnx.Rngs(seed)
            )
        }

    root, results = shared
    assert [(each["exact"], each["next example"]) for each in results] == [(True, 6), (True, 9)]
    mesh = Mesh(jax.devices(), ("x",))
    restored = module.restore(root / "run", lambda: make(2, (None, "x")), mesh=mesh)
    assert_same(restored.state, make(1))
    assert restored.extras == {"note": "same"}
    assert run("verify", root / "run").code == 0
    data = iter(grain.MapDataset.range(100).to_iter_dataset())
    with pytest.raises(schemagen.MismatchError, match=r"saved by 2 hosts.* this job has 1"):
        module.restore(root / "run", make(2), extras={"data": data})
    elastic = grain.experimental.ElasticIterator(
        grain.MapDataset.range(100), 4, grain.sharding.NoSharding()
    )
    module.restore(root / "elastic", make(2), extras={"data": elastic})
    assert next(elastic).tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("name", "error", "detail"),
    [
        ("diverged", "StateError", "copies differ"),
        ("one-sided", "RoutingError", "stray0"),
        ("steps", "UsageError", "different steps"),
        ("exists", "StepError", "exists already"),
        ("flipped", "DamageError", "model/table"),
    ],
)
def test_an_error_on_one_host_is_raised_on_both(shared, name, error, detail):
    root, results = shared
    assert all(each[name].startswith(error) and detail in each[name] for each in results)
    assert damage.names(root / "run") == ["1"]


def test_a_failed_write_on_one_host_raises_at_the_same_call_on_both(shared):
    first, second = (results["failed write"] for results in shared[1])
    assert (first["step"], first["latest"]) == (second["step"], None)
    assert first["error"].startswith("StorageError: On host 1")
    assert second["error"].startswith("StorageError")


def test_sigterm_on_one_host_saves_the_same_step_on_both(shared):
    first, second = (results["preempted"] for results in shared[1])
    assert first == second
    # Host 0 may have passed step 35 by the time that it hears.
    assert first in ({"step": 35, "saved": ["35"]}, {"step": 42, "saved": ["42"]})


def test_closing_gives_jax_its_handler_back(shared):
    assert [results["after close"] for results in shared[1]] == ["alive", "alive"]


def test_four_hosts_share_the_writing_and_agree_on_a_preemption(tmp_path):
    results = run_hosts("four_hosts", tmp_path, hosts=4)
    (step,) = (int(path.name) for path in (tmp_path / "run").glob("[0-9]*"))
    assert step in (4, 5)
    assert all(0 < host.pop("held") <= 1 << 17 for host in results)  # By both tiers together.
    assert (
        results
        == [{"local": {"step": 101, "exact": True}, "persistent": {"step": step, "exact": True}}]
        * 4
    )
    assert sorted(x.parent.name for x in tmp_path.glob("local*/101")) == ["local2", "local3"]
    sizes = []
    for host in range(4):
        files = (tmp_path / "run" / str(step)).glob(f"*/ocdbt.process_{host}*/d/*")
        sizes.append(sum(file.stat().st_size for file in files))
    assert min(sizes) > 1 << 16 and sum(sizes) < 9 << 16
    assert run("verify", tmp_path / "run").code == 0


@pytest.mark.floors
def test_a_host_fetches_only_what_it_writes_and_replicas_that_differ_are_caught(tmp_path):
    for results in run_hosts("replicas_on_devices", tmp_path, hosts=3):
        assert results["fetched"] == 2 << 16
        assert results["exact"] and results["latest"] == 1
        for name in (
            "the owner",
            "another",
            "two that cancel",
            "two small ones that cancel",
            "a later owner",
        ):
            assert results[f"{name} is first"]
            assert results[name].startswith("StateError") and "differ between" in results[name]
        assert "division by zero" in results["one device fails"]


@pytest.mark.floors
def test_orbax_reads_what_two_hosts_wrote_with_a_target_and_without(tmp_path):
    assert run_hosts("read_by_orbax", tmp_path) == [[True, True]] * 2


def test_orbax_and_schemagen_take_turns_on_two_hosts(tmp_path):
    assert run_hosts("turns_with_orbax", tmp_path) == [[[True, True], {"epoch": 2}]] * 2


def test_published_weights_on_two_hosts(tmp_path):
    assert (
        run_hosts("published_weights", tmp_path)
        == [{"imported": True, "exported": True, "refused": True}] * 2
    )


def test_a_whole_life_on_two_hosts(tmp_path):
    first, second = run_hosts("whole_life", tmp_path)
    assert first == second and 1 < len(first.pop("timed")) < 20
    assert 1 < len(first.pop("idle")) < 60
    assert first == {
        "warm": True,
        "rolled back": {"step": 2, "exact": True, "latest": 2},
        "from a shell": 2,
        "after it": 3,
        "warned": ["rolled back", "NaN"],
    }


@pytest.fixture(scope="module")
def real_machines(tmp_path_factory):
    return run_hosts("real_machines", tmp_path_factory.mktemp("machines"))


def test_hosts_that_do_not_share_the_folder_are_told_and_lose_nothing(real_machines):
    for results in real_machines:
        for error in (results["resume"], results["save"]):
            assert error.startswith("StorageError") and "do not share the run's folder" in error
    assert [results["left"] for results in real_machines] == [["1", "2"], ["1"]]


@pytest.mark.parametrize("culprit", ["host 0", "host 1"])
def test_invalid_metrics_or_steps_on_one_host_raise_on_all(real_machines, culprit):
    for results in real_machines:
        calls = results[culprit]
        metrics, step = calls["metrics"], calls["step"]
        assert metrics.startswith("UsageError") and "'loss' is a str" in metrics
        assert step.startswith("UsageError") and "not 2.5" in step
        assert (calls["not due"], calls["next due"]) == (False, metrics)
        assert results["afterwards"] == {"saved": True, "latest": 2}


def test_hosts_on_one_machine_share_its_memory(real_machines):
    assert [results["share of memory"] for results in real_machines] == [8, 8]


def test_two_hosts_under_a_mesh_on_the_accelerator_side_resume_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests/support/accelerator"), os.pathsep)
    run_hosts("demo_life", tmp_path, 6, killed=True)
    first, second = run_hosts("demo_life", tmp_path, 0)
    assert first == second and first["from"] in (4, 6) and first["exact"]


@pytest.mark.floors
def test_the_whole_run_on_two_hosts(tmp_path):
    first, second = run_hosts("whole_run", tmp_path)
    stop = first["preempted"]["to"]
    assert stop in (5, 6) and (first["heard"], second["heard"]) == ([stop, 30], [])
    for results in (first, second):
        assert results["differing"].startswith("ConfigError")
        assert "lr: 0 on host 0, 1 on 1" in results["differing"]
        assert results["changed"].startswith("ConfigError") and "lr: 1 there" in results["changed"]
        assert results["preempted"] == {"from": 0, "to": stop, "position": stop}
        assert results["finished"] == {"from": stop, "to": 30, "position": 30}


def test_a_local_step_is_resumed_only_on_the_runs_present_branch(tmp_path):
    first, second = run_hosts("one_writer", tmp_path)
    for results in (first, second):
        assert results["another run's disks"] == [4, 54]
        assert (results["pruned"], results["trained"]) == ([4, 4], [8, 58])
        assert results["accept"].startswith("ConfigError")
        assert "division by zero" in results["on_commit"][1]
    assert first["on_commit"][0] == second["on_commit"][0]


def test_a_walk_over_both_tiers(tmp_path):
    assert run_hosts("walk", tmp_path, 0, 1) == [True, True]


def test_the_tiers_of_an_earlier_release_resume(tmp_path):
    root = shutil.copytree(REPOSITORY / "tests/fixtures/tiers", tmp_path / "tiers")
    assert run_hosts("older_local_steps", root) == [[[6, 7], True]] * 2


@pytest.mark.parametrize("shape", ["2x2", "1x4"])
def test_a_local_checkpoint_is_resumed_after_the_hosts_have_swapped_indices(tmp_path, shape):
    run_hosts("swapped_hosts", tmp_path, shape, "first")
    assert run_hosts("swapped_hosts", tmp_path, shape, "second") == [[3, True]] * 2


def test_a_metric_that_only_one_host_passes_raises_on_both(tmp_path):
    for (both, first, second), saved, refused in run_hosts("evaluations_of_one_host", tmp_path):
        assert (both, saved, refused) == (None, ["3", "4", "8"], ["4"])
        assert "at different steps" in first and "at different steps" in second
