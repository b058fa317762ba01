"""A secret is never stored, printed or compared. All of these are made up."""

import json
import logging
import re

import numpy as np
import omegaconf
import pytest

import schemagen
from schemagen.checkpoint import manifest as documents
from schemagen.plan.masking import MASK, Secrets, is_secret_name, may_be_equal
from schemagen.plan.spec import Spec
from schemagen.state.config_values import read_config
from tests.support.project import generate, run

FIELDS = 'params: Params = Params(under="w")'
SECRET = "s3cr3t"


def state(value):
    return {"w": np.full(4, value, "f4")}


def config(number, lr=0.1):
    return {
        "lr": lr,
        "eos_token": "END",
        "hf_token": f"hf_{SECRET}{number}",
        "logging": {"wandbApiKey": f"{SECRET}{number}"},
        "db": f"postgres://u:{SECRET}{number}@db/x",
        "data": [f"https://host/shard?token={SECRET}{number}&part={SECRET}"],
        "argv": ["train.py", f"--hf_token=x{SECRET}{number}", "--password", f"y{SECRET}{number}"],
        "note": f"logged in with hf_{SECRET}{number}",
    }


def train(directory, settings, last, options="", accept=()):
    with generate(FIELDS, options).open_manager(directory, state(0), config=settings) as manager:
        restored = manager.restore_or_init(accept=accept)
        for step in manager.until(last):
            manager.save(state(step))
    return restored


def stored_bytes(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


def all_that_is_told(source, out):
    """What each command and function prints of a run, or writes from it."""
    commands = [
        ("show", source),
        ("show", source / "1", "--format", "json"),
        ("diff", source / "1", source / "2"),
        ("diff", source / "1", source / "2", "--format", "json"),
        ("verify", source),
        ("copy", source, out / "copy"),
        ("average", source, out / "mean", "--last", 2),
        ("prune", source, "--keep", 1, "--dry-run"),
    ]
    results = [run(*command) for command in commands]
    assert [result.code for result in results] == [0, 0, 1, 1, 0, 0, 0, 0]
    told = [result.text for result in results]
    told += [vars(info) for info in schemagen.steps(source)]
    told.append(vars(generate(FIELDS).restore(source, state(0))))
    with pytest.raises(schemagen.ConfigError) as refusal:
        train(source, config(9, lr=0.5), 3)
    assert refusal.value.problems == ("lr: 0.1 there, 0.5 now",)
    return repr([told, str(refusal.value)]).encode() + stored_bytes(out)


def as_the_release_stored_it(step, settings, accepted=()):
    file = step / "_CHECKPOINT_METADATA"
    metadata = json.loads(file.read_text())
    body = metadata["custom_metadata"]["schemagen"]
    del body["digest"]
    body["format"] = 1
    body["notes"] |= {"config": settings, "accepted": list(accepted)}
    body["digest"] = documents.digest(body)
    file.write_text(json.dumps(metadata))


def test_no_byte_that_is_written_or_printed_holds_one(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    train(tmp_path / "run", config(1), 1)
    assert train(tmp_path / "run", config(2), 2).number == 1  # All of them are rotated.
    told = all_that_is_told(tmp_path / "run", tmp_path / "out")
    assert b"postgres://u:**********@db/x" in told
    assert SECRET.encode() not in told + stored_bytes(tmp_path) + caplog.text.encode()
    assert "Accepted" not in run("show", tmp_path / "run").out


def test_those_in_a_step_of_the_release_are_masked(tmp_path):
    source = tmp_path / "run"
    train(source, config(1), 2)
    rotation = {"step": 1, "key": "hf_token", "old": f"{SECRET}1", "new": f"{SECRET}2"}
    as_the_release_stored_it(source / "1", config(1))
    as_the_release_stored_it(source / "2", config(2) | {"t": f"${{oc.env:T,{SECRET}}}"}, [rotation])
    assert SECRET.encode() not in all_that_is_told(source, tmp_path / "out")
    generate(FIELDS).save(source, state(3), step=3)
    assert train(source, config(3), 4).number == 3
    assert SECRET.encode() not in stored_bytes(source / "3") + stored_bytes(source / "4")


def test_a_secret_may_come_and_go(tmp_path):
    for step, settings in enumerate([{"hf_token": None}, {"hf_token": SECRET}, {}], 1):
        assert train(tmp_path, {"lr": 1, **settings}, step).number == step - 1


@pytest.mark.parametrize(
    "change",
    [
        {"eos_token": "STOP"},
        {"db": "postgres://u:p@other/x"},
        {"data": [f"https://elsewhere/shard?token=1&part={SECRET}"]},
        {"data": ["https://host/shard?token=1&part=2"]},
    ],
)
def test_what_is_no_secret_stays_guarded(tmp_path, change):
    train(tmp_path, config(1), 1)
    with pytest.raises(schemagen.ConfigError, match=next(iter(change))):
        train(tmp_path, config(1) | change, 2)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_schema_corrects_the_rule(tmp_path, is_old):
    options = 'secrets=["team/*/pin"], not_secret=["probe_token"]'
    settings = {"team": {"a": {"pin": SECRET}}, "probe_token": "the"}
    train(tmp_path, settings, 1, options)
    if is_old:
        as_the_release_stored_it(tmp_path / "1", settings)
    with pytest.raises(schemagen.ConfigError, match='probe_token: "the" there, "a" now'):
        train(tmp_path, settings | {"probe_token": "a"}, 2, options)
    restored = train(tmp_path, settings | {"team": {"a": {"pin": 7}}}, 2, options)
    assert restored.config == {"team": {"a": {"pin": MASK}}, "probe_token": "the"}
    assert SECRET.encode() not in stored_bytes(tmp_path / "2")


def test_names():
    secret = "token HF_TOKEN hfToken hf-token use_auth_token api_key APIKEY apiKey wandb.api_key2 PGPASSWORD db_passwd client_secret AWS_SECRET_ACCESS_KEY credentials private_key access_tokens Authorization"
    plain = "eos_token EOS_TOKEN padToken decoder_start_token max_tokens special_tokens tokenizer token_file sort_key key rng_key monkey password_length secretary author"
    assert [name for name in secret.split() if not is_secret_name(name)] == []
    assert [name for name in plain.split() if is_secret_name(name)] == []


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("redis://:p/w@d@host:6379/0", "redis://:*@host:6379/0"),
        ("mysql://u:1234@host", "mysql://u:*@host"),
        ("pip install git+https://ghp_x@host/repo", "pip install git+https://*@host/repo"),
        ("https://host/a?token=x&b=y", "https://host/a?token=*&b=y"),
        ("train.py --hf_token abc --lr 1", "train.py --hf_token * --lr 1"),
        ("host=db password=abc user=me", "host=db password=* user=me"),
        ("hf://org/name@v1", None),
        ("http://host:8080/a@b", None),
        ("abfs://container@account/x", None),
        ("what? a=b", None),
    ],
)
def test_texts(text, masked):
    found = Secrets().mask({"x": text})["x"]
    assert found.replace(MASK, "*") == (masked or text)
    assert may_be_equal(found, text) == (masked is not None)
    assert Secrets().mask({"x": found})["x"] == found


def test_every_route_from_the_environment(monkeypatch):
    monkeypatch.setenv("T", SECRET)
    omegaconf.OmegaConf.register_resolver("upper", str.upper, replace=True)
    whole = omegaconf.OmegaConf.create(
        {
            "seed": 7,
            "t": ("${oc.env:T}", "${seed}"),
            "db": {"user": "me", "word": "${oc.env:T}"},
            "password": "pw1",
            "job": {
                "u": "${t.0}",
                "seed": "${t.1}",
                "values": "${oc.dict.values:db}",
                "section": "${db}",
                "upper": "${upper:${db.word}}",
                "selected": "${oc.select:db.word,none}",
                "fallback": f"${{oc.env:ABSENT,{SECRET}}}",
                "login": "me:${password}",
                "user": "${db.user}",
            },
        }
    )
    for config, key in ((whole, ("job",)), (whole.job, ())):
        read = read_config(config, Spec("job", ()))
        stored = read.secrets.conceal(read.values, "0" * 16)
        job = stored["job"] if key else stored
        assert SECRET not in repr(stored) and "pw1" not in repr(stored)
        assert (job["seed"], job["user"], job["login"], job["values"][0]) == (7, "me", MASK, "me")
        hidden = [
            job["u"],
            job["selected"],
            job["fallback"],
            job["values"][1],
            job["section"]["word"],
        ]
        assert all(may_be_equal(text, SECRET) and not may_be_equal(text, "x") for text in hidden)
        assert may_be_equal(job["upper"], SECRET.upper())
    exempt = read_config(whole.job, Spec("job", (), not_secret=("u",)))
    assert exempt.secrets.conceal(exempt.values, "0" * 16)["u"] == SECRET


@pytest.mark.parametrize("change", [{"data": "${root}/wikipedia"}, {"size": "${oc.decode:${oc.env:B}}"}])  # fmt: skip
def test_a_text_from_the_environment_is_unreadable_and_guarded(tmp_path, monkeypatch, change):
    for name, value in {"ROOT": f"/{SECRET}", "A": "918273645", "B": "2"}.items():
        monkeypatch.setenv(name, value)
    written = {"root": "${oc.env:ROOT}", "data": "${root}/c4", "size": "${oc.decode:${oc.env:A}}"}
    for last in (1, 2):
        train(tmp_path, omegaconf.OmegaConf.create(written), last)
    with pytest.raises(schemagen.ConfigError, match=next(iter(change))) as refusal:
        train(tmp_path, omegaconf.OmegaConf.create(written | change), 3)
    told = stored_bytes(tmp_path) + str(refusal.value).encode()
    assert SECRET.encode() not in told and b"918273645" not in told
    assert "config" not in run("diff", tmp_path / "1", tmp_path / "2").out


TOKEN = "Zq8xK2mP9vT4bN7cL1wR5yH3"


@pytest.mark.parametrize("with_config", [False, True])
def test_a_token_under_an_innocent_name_reaches_no_checkpoint_and_no_copy(tmp_path, with_config):
    settings = {
        "wandb": {"key": "0123456789abcdef" * 2 + "01234567"},
        "gemini_key": "made-up-value-1",
        "webhook_url": "https://hooks.example/services/T0/B0/abc",
        "argv": ["--hf_token", "made-up-2"],
        "note": f"use {TOKEN} here",
        "shards": [f"https://host/{number}?sig=made-up-3" for number in range(5000)],
    }
    job, target = generate(FIELDS), state(0) | {"key": f"static{TOKEN}"}
    for folder in ("run", "twin"):
        with job.open_manager(tmp_path / folder, dict(target), config=settings) as manager:
            manager.save(target | state(1), step=1)
    flags = ["--with-config"] * with_config
    assert run("copy", tmp_path / "run", tmp_path / "copy", *flags).code == 0
    assert run("average", tmp_path / "run", tmp_path / "mean", "--last=1", *flags).code == 0
    assert not re.search(f"{TOKEN}|made-up|0123456789a|T0/B0".encode(), stored_bytes(tmp_path))
    notes = [schemagen.steps(tmp_path / name)[0].config["note"] for name in ("run", "twin")]
    assert notes[0] != notes[1]  # Each run has its own salt.
    for folder in (tmp_path / "run", tmp_path / "copy"):
        assert train(folder, settings, 1).state["w"][0] == 1
        for change in ({"note": f"use {TOKEN}x here"}, {"shards": settings["shards"][::-1]}):
            with pytest.raises(schemagen.ConfigError, match=next(iter(change))):
                train(folder, settings | change, 1)


def test_ordinary_texts_stay_readable():
    texts = "meta-llama/Meta-Llama-3-8B-Instruct gs://bucket/runs/2027-01-01T12-30-00/lr3e-4_bs256 LlamaForCausalLMWithValueHead dots_with_no_batch_dims_saveable <|begin_of_text|>"
    settings = {"names": texts.split(), "sort_key": "length", "files": texts.split() * 9}
    assert Secrets().conceal(settings, "0" * 16) == settings


def test_a_url_is_not_echoed_in_an_error():
    with pytest.raises(schemagen.UsageError) as refusal:
        schemagen.steps(f"https://me:{SECRET}@host/run")
    assert SECRET not in str(refusal.value)


def test_a_metric_stays_text_in_an_error(tmp_path):
    name = "\x1b[31m\n::error::x"
    generate(FIELDS).save(tmp_path, state(1), step=1, metrics={name: 1})
    texts = [run("prune", tmp_path, "--keep-best", metric).text for metric in ("loss", name)]
    for text in [*texts, run("show", tmp_path).text]:
        assert "error::x" in text
        assert not re.search(r"\x1b|^\s*::", text, re.MULTILINE)


def test_deep_sets_and_huge_integers_are_refused(tmp_path):
    deep = frozenset()
    for _ in range(2000):
        deep = frozenset({deep})
    with pytest.raises(schemagen.UsageError, match="nested more than 50"):
        generate(FIELDS).save(tmp_path, state(1), step=1, config={"x": deep})
    with pytest.raises(schemagen.UsageError, match="4,096 bits"):
        generate(FIELDS).save(tmp_path, state(1), step=1, extras={"x": [10**5000]})
    assert schemagen.steps(tmp_path) == []
