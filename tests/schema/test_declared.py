"""A schema declares its config and its extras, and CI then sees what a resume would refuse."""

import json
import subprocess
import sys

import numpy as np
import pytest

import schemagen
from tests.support.project import FIELDS, REPOSITORY, generate
from tests.support.states import assert_same, other_seed, trained

NET = """
import dataclasses, optax, os, time, uuid
from tests.support.states import make_state

def make():
    return make_state(tx={tx})

@dataclasses.dataclass
class Config:
    {config}
"""
EXTRAS = "epoch: Extra[int] = Extra(default=0)\ndata: Extra = Extra()\n"


def release(project, tx="optax.adam(0.1)", config="lr: float = 0.1", extras="", options=""):
    project.write("net.py", NET.format(tx=tx, config=config))
    project.schema(FIELDS + extras, f'factory="net:make", config="net:Config", {options}')
    project.ok("build")
    project.ok("lock")


def breaking(project):
    return project.findings("breaking", "--against", "HEAD")


def test_another_optimizer_class_fails_breaking_and_verify(project):
    import optax

    from tests.support.states import make_state, train

    release(project)
    project.commit()
    state = train(make_state(tx=optax.adam(0.1)), 0, 2)
    project.load().save("run", state)

    release(project, tx="optax.adabelief(0.1)")
    (ci,), (stored,) = breaking(project), project.findings("verify", "run", "--schema", "job")
    assert (ci["rule"], stored["rule"]) == ("class-changed", "does-not-restore")
    edit = 'Accept("optimizer/opt_state/0")'
    assert edit in ci["details"] and edit in stored["details"]

    release(project, tx="optax.adabelief(0.1)", options=f"version=2, migrations={{2: [{edit}]}}")
    assert breaking(project) == project.findings("verify", "run", "--schema", "job") == []
    target = make_state(9, tx=optax.adabelief(0.1))
    assert_same(project.load().restore("run", target).state, state)


@pytest.mark.parametrize(
    ("change", "rule", "line", "edit"),
    [
        ({"config": "lr: float = 0.2"}, "config-changed", 5, 'Accept("config:lr")'),
        (
            {"config": "rate: float = 0.1"},
            "config-key-removed",
            5,
            'Rename("config:lr", "config:rate")',
        ),
        ({"config": "seed: int = 1"}, "config-key-removed", 5, 'Drop("config:lr")'),
        ({"extras": "data: Extra = Extra()"}, "extra-added", 11, 'Add("extras:data")'),
    ],
)
def test_breaking_names_the_line_and_prints_the_edit(project, change, rule, line, edit):
    release(project)
    project.commit()
    release(project, **change)
    (finding,) = breaking(project)
    assert (finding["rule"], finding["path"], finding["line"]) == (rule, "schemas/job.py", line)
    assert f"            {edit}," in finding["details"]


def test_a_flag_that_the_code_sets_is_locked(project):
    release(project)
    project.commit()
    flag = 'import jax; jax.config.update("jax_default_matmul_precision", "highest")'
    release(project, config=f"{flag}; lr: float = 0.1")
    (finding,) = breaking(project)
    assert 'Accept("config:jax_default_matmul_precision")' in finding["details"]


def test_a_migration_serves_a_run_once_and_is_recorded(project):
    release(project)
    project.load().save("run", trained(), config={"lr": 0.1, "seed": 0}, extras={"epochs": 4})
    edits = 'Accept("config:lr"), Rename("config:lr", "config:opt/lr"), Rename("extras:epochs", "extras:epoch")'
    release(project, options=f"version=2, migrations={{2: [{edits}]}}")
    job = project.load()
    with job.open_manager("run", other_seed, config={"opt": {"lr": 0.2}, "seed": 0}) as manager:
        restored = manager.restore_or_init()
        manager.save(restored.state, step=4)
    assert restored.extras == job.restore("run", other_seed).extras == {"epoch": 4}
    shown = json.loads(project.ok("show", "run", "--format", "json").out)
    assert shown["accepted"] == [{"step": 3, "key": "opt/lr", "old": 0.1, "new": 0.2}]
    manager = job.open_manager("run", other_seed, config={"opt": {"lr": 0.3}, "seed": 0})
    with manager, pytest.raises(schemagen.ConfigError, match=r"opt/lr: 0\.2 there, 0\.3 now"):
        manager.restore_or_init()


def test_a_manager_that_does_not_resume_migrates_the_config_too(project):
    release(project)
    project.load().save("run", trained(), config={"lr": 0.1})
    release(project, options='version=2, migrations={2: [Rename("config:lr", "config:rate")]}')
    manager = project.load().open_manager("run", other_seed, config={"rate": 0.2})
    with manager, pytest.raises(schemagen.ConfigError, match=r"rate: 0\.1 there"):
        manager.save(trained(4))
    with project.load().open_manager("run", other_seed, config={"rate": 0.1}) as manager:
        assert manager.save(trained(4))


def test_verify_knows_that_a_job_may_override_a_default(project):
    release(project, tx="__import__('tests.support.states').support.states.ADAMW")
    project.load().save("run", trained(), config={"lr": 0.3})
    assert "config:lr: 0.3 there, 0.1 now" in project.ok("verify", "run", "--schema", "job").out
    project.load().save("other", trained(), config={"lr": 0.1, "gone": 1})
    assert project.rules("verify", "other", "--schema", "job") == {"does-not-restore"}


def test_the_lock_holds_no_secret_and_is_the_same_each_time(project):
    config = """hf_token: str = "hunter2hunter2"
    url: str = "https://me:hunter3@host/c4?sig=hunter4"
    started: float = dataclasses.field(default_factory=time.time)"""
    release(project, config=config, options='may_change=["started"]')
    assert "hunter" not in (project.root / "schemas/job.lock").read_text()
    project.commit()
    project.ok("lock", "--check")
    release(project, config=config.replace("hunter2", "x"), options='may_change=["started"]')
    assert breaking(project) == []
    release(project, config=config.replace("hunter4", "x"), options='may_change=["started"]')
    assert [finding["rule"] for finding in breaking(project)] == ["config-changed"]


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ("id: str = dataclasses.field(default_factory=uuid.uuid4)", '`may_change=["id"]`'),
        ("lr: float", "Give each field a default"),
        ("f: object = dataclasses.field(default_factory=lambda: lambda: 1)", "not plain data"),
    ],
)
def test_a_config_without_stable_defaults_is_not_locked(project, config, advice):
    project.write("net.py", NET.format(tx="optax.sgd(1)", config=config))
    project.schema(options='factory="net:make", config="net:Config"')
    (finding,) = project.findings("lock")
    assert (finding["rule"], finding["line"]) == ("invalid-config", 5)
    assert advice in finding["message"]


def test_an_older_lock_raises_no_false_alarm(project):
    release(project)
    file = project.root / "schemas/job.lock"
    lock = json.loads(file.read_text())
    older = {key: x for key, x in lock.items() if key not in ("config", "config_from", "names")}
    file.write_text(json.dumps(older | {"format": 1}))
    project.commit()
    assert "stale-lock" in project.rules("lint")
    release(project, extras=EXTRAS)
    assert breaking(project) == []


def test_a_lock_that_lacks_a_declaration_is_stale(project):
    release(project)
    project.commit()
    project.schema(FIELDS + EXTRAS, 'factory="net:make", config="net:Config"')
    assert project.rules("breaking", "--against", "HEAD") == {"stale-lock", "extra-added"}
    project.schema(options='factory="net:make"')
    project.ok("lock")
    assert project.rules("breaking", "--against", "HEAD") == {"config-undeclared"}


@pytest.mark.parametrize(
    ("field", "advice"),
    [
        ("epoch: Extra[int] = Extra()", "write `epoch: Extra[int] = Extra(default=...)`"),
        ("epoch: Extra[int] = Extra(default=None)", "`Extra[int | None]`"),
        ("epoch: Extra[int] = 0", "`epoch: Extra[int] = Extra(default=0)`"),
        ("epoch: int = Extra(default=0)", "did you mean 'Extra'"),
        ("epoch: Extra = Extra(0)", "`Extra(default=0)`"),
        ("epoch = Extra(default=0)", "`epoch: Extra = Extra(...)`"),
        ("data: Extra = Extra(default=iter([]))", "Declare an iterator with `Extra()`"),
        ('data: Extra["Loader"] = Extra()', "without quotes"),
        ("_data: Extra = Extra()", "starts with `_`"),
    ],
)
def test_a_bad_extra_is_a_finding_on_its_line(project, field, advice):
    project.schema(FIELDS + field + "\n")
    (finding,) = project.findings("lint")
    assert (finding["rule"], finding["path"], finding["line"]) == (
        "invalid-schema",
        "schemas/job.py",
        11,
    )
    assert advice in finding["message"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ('factory="net:make", config="net:Confg"', "did you mean 'Config'"),
        ('factory="net:make", config="net.Config"', '"train:Config"'),
        ('config="net:Config"', "also set `factory"),
        ('version=2, migrations={2: [Rename("config:a", "extras:a")]}', "both paths must lie"),
        ('version=2, migrations={2: [Resize("config:a")]}', "does not apply to `config:`"),
        ('version=2, migrations={2: [Drop("extras:a/b")]}', "name one whole extra"),
        ("counts_from=2", "0 or 1"),
    ],
)
def test_a_bad_option_is_a_finding_on_its_line(project, options, advice):
    project.write("net.py", "def make(): ...\nclass Config: ...\n")
    project.schema(options=options)
    findings = [x for x in project.findings("lint") if x["line"] == 5 and advice in x["message"]]
    assert findings, project.findings("lint")


def test_a_mistyped_key_in_a_migration_fails_breaking(project):
    release(project)
    project.commit()
    release(project, options='version=2, migrations={2: [Drop("config:lt")]}')
    (finding,) = breaking(project)
    assert "the nearest stored path is config:lr" in finding["message"]


@pytest.fixture(scope="module")
def job():
    return generate(FIELDS + EXTRAS + "losses: Extra[list[float]] = Extra(default=[])\n")


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        ({}, "declares iterators that were not passed"),
        ({"data": np.random.default_rng(), "epochs": 1}, "did you mean 'epoch'"),
        ({"data": [1, 2]}, "a list has no state to restore"),
        ({"data": np.random.default_rng(), "epoch": np.random.default_rng()}, "a plain value"),
    ],
)
def test_the_first_start_refuses_other_extras(job, tmp_path, extras, cause):
    with job.open_manager(tmp_path, other_seed) as manager:
        with pytest.raises(schemagen.UsageError, match=cause):
            manager.restore_or_init(extras=extras)
        with pytest.raises(schemagen.UsageError, match=cause):
            manager.save(trained(), extras=extras)
    assert schemagen.steps(tmp_path) == []


def test_defaults_are_fresh_copies_and_values_come_back(job, tmp_path):
    for folder, losses in [("a", []), ("b", []), ("a", [0.5])]:
        with job.open_manager(tmp_path / folder, other_seed) as manager:
            restored = manager.restore_or_init(extras={"data": np.random.default_rng(0)})
            assert restored.extras["losses"] == losses
            restored.extras["losses"].append(0.5)
            manager.save(trained(), step=restored.number + 1, extras={"epoch": 7})
    extras = job.restore(tmp_path / "a", other_seed).extras
    assert (extras["epoch"], extras["losses"]) == (7, [0.5, 0.5])


def test_a_late_undeclared_extra_costs_no_training(job, tmp_path):
    with job.open_manager(tmp_path, other_seed, every=100) as manager:
        manager.restore_or_init(extras={"data": np.random.default_rng(0)})
        manager.save(trained(1))
        with pytest.raises(schemagen.UsageError, match="declares no extra 'best'"):
            manager.save(trained(2), extras={"best": 0.1, "epoch": 1})
        assert manager.latest_step() == 2
    with job.open_manager(tmp_path, other_seed) as manager:
        restored = manager.restore_or_init(extras={"data": np.random.default_rng(1)})
    assert restored.extras["epoch"] == 1
    assert_same(restored.state, trained(2))


TYPED = """\
epoch: Extra[int] = Extra(default=0)
best: Extra[float | None] = Extra(default=float("inf"))
seen: Extra[dict[str, tuple[int, ...]]] = Extra(default={'a"\\n': (1,), "b": (1, 2), "c": ()})
rng: Extra[__import__("random").Random] = Extra()
data: Extra = Extra()
"""


def test_the_generated_module_holds_the_defaults_and_is_formatted(project):
    project.schema(FIELDS + TYPED)
    project.ok("build")
    project.load().save("run", trained())
    extras = project.load().restore("run", other_seed).extras
    assert extras == {"epoch": 0, "best": np.inf, "seen": {'a"\n': (1,), "b": (1, 2), "c": ()}}
    for check in (["format", "--diff"], ["check"]):
        command = [sys.executable, "-m", "ruff", *check, "--isolated", "generated"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_mypy_catches_a_wrong_name_or_type_of_an_extra(project):
    project.schema(FIELDS + TYPED)
    project.ok("build")
    script = project.write(
        "use.py",
        """
import random
from typing import assert_type
from generated import job

def make() -> dict[str, int]: return {}

with job.open_manager("run", make, every=5) as manager:
    restored = manager.restore_or_init(extras={"rng": random.Random(), "data": object()})
    assert_type(restored.state, dict[str, int])
    assert_type(restored.extras["epoch"], int)
    manager.save(restored.state, extras={"epoch": 1, "best": None})
    restored.extras["epochs"]  # wrong
    manager.save(restored.state, extras={"epoch": "1"})  # wrong
    manager.save(restored.state, extras={"epochs": 1})  # wrong
    manager.restore_or_init(extras={"rng": 3})  # wrong
job.save("run", make(), extras={"best": "x"})  # wrong
assert_type(job.restore("run", make).extras["best"], float | None)
""",
    )
    command = [sys.executable, "-m", "mypy", script, project.root / "generated/job.py"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    errors = {line.split(":")[1] for line in result.stdout.splitlines() if ": error:" in line}
    lines = enumerate(script.read_text().splitlines(), 1)
    assert errors == {str(number) for number, line in lines if "# wrong" in line}, result.stdout
