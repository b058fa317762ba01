"""A resume under other settings is another run."""

import dataclasses
import functools
import getpass
import inspect
import json
import os
import socket
import subprocess
import sys

import jax
import omegaconf
import optax
import pydantic
import pytest

import schemagen
from tests.support import configs
from tests.support.configs import to_plain
from tests.support.damage import flip_largest_chunk, names
from tests.support.history import assert_holds, state
from tests.support.project import REPOSITORY, generate, run
from tests.support.states import files

CONFIG = {"lr": 0.1, "seed": 0, "batch": 4, "log_every": 5, "eval": {"every": 9}}


def job():
    return generate("all: Params = Params()", 'may_change=["log_every", "eval", "heads/*/note"]')


def resume(folder, config, step=None, **options):
    with job().open_manager(folder, state, config=config) as manager:
        restored = manager.restore_or_init(**options)
        if step is not None:
            manager.save(state(a=step), step=step)
    return restored


@pytest.mark.parametrize("kind", configs.KINDS)
def test_each_kind_of_config_is_stored_and_guarded(tmp_path, kind):
    make = configs.KINDS[kind]
    assert resume(tmp_path, make(0.1), step=1).config is None
    assert resume(tmp_path, make(0.1)).config == configs.plain(0.1)
    assert resume(tmp_path, configs.plain(0.1)).config == schemagen.steps(tmp_path)[0].config
    with pytest.raises(schemagen.ConfigError) as caught:
        resume(tmp_path, make(0.2))
    assert caught.value.problems == ("optimizer/lr: 0.1 there, 0.2 now",)
    assert 'accept=["optimizer/lr"]' in str(caught.value)


def test_odd_values_count_by_name(tmp_path):
    resume(tmp_path, configs.ODD, step=1)
    stored = resume(tmp_path, configs.ODD).config
    assert stored["dtypes"] == ["bfloat16", "float32", "int8"]
    assert (stored["enum"], stored["path"], stored["class"]) == ("FAST", "data/train", "Optimizer")
    assert stored["functions"] == ["gelu", "relu", "tanh", "tanh"]
    assert stored["partial"]["keywords"] == {"negative_slope": 0.2}
    assert stored["keys"] == {"1": "one", "FAST": "fast"}


@pytest.mark.slow
def test_another_process_and_hash_seed_raise_no_alarm():
    here = [to_plain(configs.ODD), *(configs.plain(0.1) for _ in configs.KINDS)]
    for seed in ("1", "2"):
        command = [sys.executable, "-m", "tests.support.configs"]
        env = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output(command, cwd=REPOSITORY, env=env, text=True)
        assert json.dumps(json.loads(printed), sort_keys=True) == json.dumps(here, sort_keys=True)


@pytest.mark.parametrize("change", [{"lr": 0.2}, {"seed": 1}, {"batch": 8}, {"lr": {"peak": 0.1}}])
def test_a_changed_value_is_refused_before_anything_is_read_or_moved(tmp_path, change):
    for step in (1, 2):
        resume(tmp_path, CONFIG, step)
    flip_largest_chunk(tmp_path / "2")
    before = files(tmp_path)
    with job().open_manager(tmp_path, state, config=CONFIG | change) as manager:
        for call in (manager.restore_or_init, lambda: manager.rollback(1)):
            with pytest.raises(schemagen.ConfigError, match=f"{next(iter(change))}: "):
                call()
    assert files(tmp_path) == before


def test_may_change_covers_prefixes_wildcards_and_new_keys(tmp_path):
    resume(tmp_path, CONFIG | {"heads": [{"note": "a", "size": 2}]}, step=1)
    later = CONFIG | {"log_every": 1, "eval": {"data": "b"}, "heads": [{"note": "b", "size": 2}]}
    assert_holds(resume(tmp_path, later).state, a=1)
    with pytest.raises(schemagen.ConfigError, match="heads/0/size"):
        resume(tmp_path, later | {"heads": [{"note": "b", "size": 3}]})


def test_an_accepted_change_is_recorded_once_and_carried_forward(tmp_path):
    resume(tmp_path, CONFIG, step=1)
    lower = CONFIG | {"lr": 0.01, "log_every": 2}
    for accept in (None, [""], ["seed"]):
        with pytest.raises(schemagen.ConfigError):
            resume(tmp_path, lower, accept=accept)
    for step in (2, 3):
        resume(tmp_path, lower, step, accept=["lr"])
    job().save(tmp_path, state(a=4), step=4)
    shown = json.loads(run("show", tmp_path, "--format", "json").out)
    assert shown["config"] == lower
    assert shown["accepted"] == [{"step": 1, "key": "lr", "old": 0.1, "new": 0.01}]
    assert "after step 1, lr from 0.1 to 0.01" in run("show", tmp_path).out
    with job().open_manager(tmp_path, state, config=lower) as manager:
        assert_holds(manager.rollback(1, accept="lr").state, a=1)
    assert names(tmp_path)[:2] == ["1", "2.rolled-back"]


def test_a_warm_start_and_a_restore_compare_nothing(tmp_path):
    resume(tmp_path / "old", CONFIG, step=1)
    assert resume(tmp_path / "new", {"lr": 5}, init_from=tmp_path / "old").config is None
    with job().open_manager(tmp_path / "old", state, config=CONFIG | {"lr": 5}) as manager:
        restored = manager.restore()
        with pytest.raises(schemagen.ConfigError, match=r"lr: 0\.1 there, 5 now"):
            manager.save(restored.state, step=2)


def test_no_secret_is_stored(tmp_path, monkeypatch):
    class Keys(pydantic.BaseModel):
        token: pydantic.SecretStr

    monkeypatch.setenv("TOKEN", "hunter2")
    written = {"key": "${oc.env:TOKEN}", "url": "https://${key}@x", "size": 2, "twice": "${size}"}
    config = {"keys": Keys(token="hunter2"), "omega": omegaconf.OmegaConf.create(written)}
    resume(tmp_path, config, step=1)
    text = (tmp_path / "1/_CHECKPOINT_METADATA").read_text()
    for secret in ("hunter2", f'"{getpass.getuser()}"', socket.gethostname(), str(REPOSITORY)):
        assert secret not in text
    assert resume(tmp_path, config).config["omega"]["twice"] == 2


def cyclic():
    config = {"a": []}
    config["a"].append(config)
    return config


def laughs():
    value = [0] * 10
    for _ in range(30):
        value = [value] * 10
    return {"a": value}


def deep():
    config = {}
    for _ in range(5000):
        config = {"a": config}
    return config


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (cyclic, "cyclic"),
        (laughs, "more than 100,000"),
        (deep, "nested more than 50"),
        (lambda: {"a": "x" * (1 << 23)}, "characters"),
        (lambda: {1: 0, "1": 0}, "two keys"),
        (lambda: [1], "not a list"),
    ],
)
def test_a_bad_config_is_refused_when_the_manager_opens(tmp_path, make, says):
    with pytest.raises(schemagen.UsageError, match=says):
        job().open_manager(tmp_path, state, config=make())


def test_values_stay_text(tmp_path):
    nasty = {"name\n\x1b[2J": "a\nb\x1b[31m\u202e[bold]"}
    resume(tmp_path, nasty, step=1)
    with pytest.raises(schemagen.ConfigError) as caught:
        resume(tmp_path, dict.fromkeys(nasty, "c"))
    for text in (str(caught.value), run("show", tmp_path).out):
        assert "[bold]" in text and all(line.isprintable() for line in text.splitlines())


def test_diff_names_extras_and_settings(tmp_path):
    for step, position in ((1, 1), (2, 999)):
        extras = {"data": position, "same": float("nan")}
        job().save(tmp_path, state(), step=step, extras=extras, config={"lr": step})
    result = run("diff", tmp_path / "1", tmp_path / "2")
    assert result.code == 1
    assert result.out == "extra data: 1 in A, 999 in B\nconfig lr: 1 in A, 2 in B\n"
    assert "  data: 999" in run("show", tmp_path).out


@pytest.mark.slow
@pytest.mark.parametrize("has_git", [True, False])
def test_provenance(project, has_git):
    project.schema("all: Params = Params()")
    project.ok("build")
    script = "import numpy\nfrom generated import job\n"
    script += "for step in (1, 2):\n    job.save('run', [numpy.ones(2)], step=step)\n"
    project.write("train.py", script)
    project.commit()
    project.write("train.py", script + "# Changed.\n")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    env = os.environ | ({} if has_git else {"PATH": ""})
    subprocess.run([sys.executable, "train.py", "--token=hunter2"], env=env, check=True)
    found = schemagen.steps("run")[-1].provenance
    assert found.pop("versions")["python"].startswith("3.") and found.pop("devices")["hosts"] == 1
    assert found == {"script": "train.py"} | ({"commit": commit, "dirty": True} if has_git else {})
    assert 'script: "train.py"' in run("show", "run").out


def test_a_renamed_key_and_a_missing_config_are_refused(tmp_path):
    resume(tmp_path, CONFIG, step=1)
    renamed = {"rate" if key == "lr" else key: value for key, value in CONFIG.items()}
    with pytest.raises(schemagen.ConfigError, match=r'lr: 0.1 there, "\(absent\)" now'):
        resume(tmp_path, renamed)
    with pytest.raises(schemagen.ConfigError, match="Pass `config=`"):
        resume(tmp_path, None)
    resume(tmp_path, None, step=2, accept=["config"])
    assert schemagen.steps(tmp_path)[-1].config == CONFIG


def test_a_new_key_is_recorded_and_one_that_is_gone_is_refused(tmp_path):
    resume(tmp_path, CONFIG, step=1)
    resume(tmp_path, CONFIG | {"weight_decay": 1}, step=2)
    for config in (CONFIG, {}):
        with pytest.raises(schemagen.ConfigError, match="weight_decay: 1 there"):
            resume(tmp_path, config)
    resume(tmp_path, CONFIG, step=3, accept=["weight_decay"])
    shown = run("show", tmp_path).out
    assert 'after step 1, weight_decay from "(absent)" to 1' in shown and "after step 2, w" in shown


class Warmup:
    def __init__(self, **kwargs):
        self.steps = kwargs["steps"]

    def rate(self, step):
        return step / self.steps


def closure(rate):
    @functools.wraps(closure)
    def lr(step):
        return rate

    return lr


OPAQUE = {
    "closure": closure(0.1),
    "object": Warmup(steps=5),
    "method": Warmup(steps=5).rate,
    "lambda": lambda step: CONFIG["lr"],
    "schedule": optax.cosine_decay_schedule(1e-3, 100),
    "optimizer": optax.adam(0.1),
    "in a partial": functools.partial(optax.adam, optax.constant_schedule(0.1)),
}


@pytest.mark.parametrize("value", OPAQUE.values(), ids=OPAQUE)
def test_what_no_resume_could_compare_is_refused_at_the_first_start(tmp_path, value):
    with pytest.raises(schemagen.UsageError, match=r'may_change=\["part'):
        resume(tmp_path / "run", {"part": value})
    assert names(tmp_path) == []
    job().save(tmp_path, state(a=1), step=1, config={"part": value, "lr": 1})
    config = {"part": closure(0.2), "eval": value, "lr": 1}
    with job().open_manager(tmp_path, state, config=config, may_change=["part"]) as manager:
        assert_holds(manager.restore_or_init().state, a=1)


def test_a_policy_of_jax_is_a_name_or_is_refused(tmp_path):
    """It is an object in JAX 0.10, and a function later."""
    policy = jax.checkpoint_policies.dots_saveable
    if inspect.isfunction(policy):
        assert to_plain({"remat": policy}) == {"remat": "dots_saveable"}
    else:
        with pytest.raises(schemagen.UsageError, match="remat: <DotsSaveable>"):
            resume(tmp_path, {"remat": policy})


def test_the_class_of_a_nested_object_is_compared_and_the_roots_is_not(tmp_path):
    def make(root, nested):
        inner = dataclasses.make_dataclass(nested, ["steps"])(9)
        return dataclasses.make_dataclass(root, ["schedule"])(inner)

    resume(tmp_path, make("Config", "Cosine"), step=1)
    assert_holds(resume(tmp_path, make("Settings", "Cosine")).state, a=1)
    with pytest.raises(schemagen.ConfigError, match='schedule: "Cosine" there, "Linear" now'):
        resume(tmp_path, make("Config", "Linear"))


def test_a_flag_that_flips_in_an_upgrade_is_refused(tmp_path, monkeypatch):
    resume(tmp_path, CONFIG, step=1)
    monkeypatch.setattr(jax, "__version__", "99.0")
    with jax.threefry_partitionable(False), pytest.raises(schemagen.ConfigError, match="threefry"):
        resume(tmp_path, CONFIG)


def test_a_flag_of_jax_is_compared_without_a_config(tmp_path):
    resume(tmp_path, None, step=1)
    with jax.default_matmul_precision("bfloat16"):
        with pytest.raises(schemagen.ConfigError, match="jax_default_matmul_precision"):
            resume(tmp_path, None)
        resume(tmp_path, None, accept=["jax_default_matmul_precision"])
