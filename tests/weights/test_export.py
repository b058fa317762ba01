"""Weights on their way out: from a state, and from a checkpoint."""

import json
import resource
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file

import schemagen
from tests.support.damage import flip_largest_chunk
from tests.support.published import ENTRIES, FIELDS, contents, mapped, publish, state, tensors
from tests.support.states import assert_same, files

TUNED = """\
adapters: Params = Params("nnx.LoRAParam", under="model")
base: Frozen = Frozen("nnx.Param", under="model")
opt_state: OptState = OptState(under="optimizer/opt_state")
step: Step = Step(under="optimizer/step")
"""
LORA = """
Tensor("fc.weight", "model/kernel", "o i -> i o"), Tensor("fc.bias", "model/bias"), Skip("mask"),
Lora("model/kernel", a="model/lora/lora_a", b="model/lora/lora_b", scale=2),
"""
X = np.random.default_rng(0).standard_normal((5, 4), np.float32)


def tunable(seed=0):
    model = nnx.LoRALinear(4, 6, lora_rank=2, rngs=nnx.Rngs(seed))
    return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.LoRAParam)}


def tune(state):
    for _ in range(3):
        grads = nnx.grad(
            lambda model: (model(X) ** 2).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam)
        )(state["model"])
        state["optimizer"].update(state["model"], grads)
    return state


def linear(seed):
    rng = np.random.default_rng(seed)
    return {
        name: rng.standard_normal(shape, "f4")
        for name, shape in {"fc.weight": (6, 4), "fc.bias": 6, "mask": 2}.items()
    }


def unskipped(seed, dtype=np.float32):
    return {name: x for name, x in tensors(seed, dtype).items() if "mask" not in name}


def test_shards_an_index_and_companions(tmp_path):
    source, out = publish(tmp_path / "in", tensors(1)), tmp_path / "a" / "out"
    for name, text in {
        "config.json": '{"torch_dtype": "float32"}',
        "tokenizer.json": "{}",
        "run.py": "",
    }.items():
        (source / name).write_text(text)
    mapped().export_weights(
        out, state(2), like=source, also=["run.py"], dtype=jnp.bfloat16, max_shard_size="2KB"
    )
    expected = tensors(1) | unskipped(2, jnp.bfloat16)
    assert contents(out) == contents(publish(tmp_path / "expected", expected))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in expected.values())
    shards = set(index["weight_map"].values())
    assert len(shards) > 3 and {*files(out)} == {
        *shards,
        "model.safetensors.index.json",
        "config.json",
        "tokenizer.json",
        "run.py",
    }
    for shard in shards:
        assert sum(x.nbytes for x in load_file(out / shard).values()) <= 2000
        assert safe_open(out / shard, "numpy").metadata() == {"format": "pt"}
        assert (out / shard).stat().st_mode == (out / "config.json").stat().st_mode
    assert json.loads((out / "config.json").read_text()) == {"torch_dtype": "bfloat16"}


def test_a_folder_keeps_what_it_holds(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    mapped().export_weights(tmp_path, state(1))
    before = files(tmp_path)
    assert before.keys() == {"notes.txt", "model.safetensors"}
    with pytest.raises(schemagen.UsageError, match="already holds weights"):
        mapped().export_weights(tmp_path, state(2))
    assert files(tmp_path) == before


def test_a_failed_export_leaves_nothing(tmp_path):
    out, tied, large = tmp_path / "a" / "out", state(1), state(1)
    tied["model"]["head"] = -tied["model"]["embed"]
    with pytest.raises(schemagen.MismatchError, match="model/embed and model/head differ"):
        mapped(ENTRIES + 'Tensor("embed.weight", "model/head")').export_weights(out, tied)
    with pytest.raises(schemagen.MismatchError, match=r"model/head: .* has no tensor"):
        mapped().export_weights(out, tied)
    large["model"]["conv"] *= 1e9
    with pytest.raises(schemagen.StateError, match=r"model/conv.*does not fit float16"):
        mapped().export_weights(out, large, dtype="float16", max_shard_size=100)
    for option in ({"dtype": "int8"}, {"max_shard_size": 0}, {"max_shard_size": "big"}):
        with pytest.raises(schemagen.UsageError, match=next(iter(option))):
            mapped().export_weights(out, large, **option)

    module, limits = mapped(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(schemagen.StorageError, match="File too large"):
            module.export_weights(out, large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files(tmp_path) == {}


def test_adapters_of_scanned_layers_with_heads(tmp_path):
    rng = np.random.default_rng(0)
    kernel, a, b = (
        rng.standard_normal(shape, "f4") for shape in [(3, 4, 2, 5), (3, 4, 3), (3, 3, 10)]
    )
    entries = 'Tensor("h.{l}", "model/k", "(h k) d -> l d h k"), Lora("model/k", a="model/a", b="model/b", scale=0.5)'
    mapped(entries).export_weights(
        tmp_path, {"model": jax.tree.map(jnp.asarray, {"k": kernel, "a": a, "b": b})}
    )
    merged = load_file(tmp_path / "model.safetensors")
    assert len(merged) == 3
    for n in range(3):
        np.testing.assert_allclose(
            merged[f"h.{n}"].T, kernel[n].reshape(4, 10) + 0.5 * a[n] @ b[n], rtol=1e-6
        )


@pytest.mark.parametrize("argument", ["base", "init_from"])
def test_a_fine_tune_from_start_to_export(project, argument):
    project.schema(TUNED, f'mappings={{"hf": [{LORA}]}}')
    project.ok("build")
    module, root = project.load(), project.root
    source, other = publish(root / "in", linear(1)), publish(root / "other", linear(2))

    def begin(source):
        with module.open_manager(root / "run", tunable) as manager:
            return manager.restore_or_init(**{argument: schemagen.Base(source, mapping="hf")})

    tuned = tune(begin(source).state)
    np.testing.assert_array_equal(tuned["model"].kernel[...], linear(1)["fc.weight"].T)
    module.save(root / "run", tuned)
    assert_same(begin(source).state, tuned)
    with pytest.raises(schemagen.MismatchError, match="other Frozen weights"):
        begin(other)

    module.export_weights(root / "live", tuned, like=source)
    merged = load_file(root / "live" / "model.safetensors")
    update = tuned["model"].lora(X)
    assert abs(update).max() > 0.01
    np.testing.assert_allclose(
        X @ merged["fc.weight"].T + merged["fc.bias"], tuned["model"](X) + update, atol=1e-5
    )
    for options, says in [
        ([], "--base"),
        (["--like", "in", "--base", "other"], "other Frozen weights"),
    ]:
        result = project.run("export", "run", "out", "--schema", "job", *options)
        assert result.code and says in result.err and not (root / "out").exists()
    project.ok("export", "run", "out", "--schema", "job", "--like", "in")
    assert contents(root / "out") == contents(root / "live")


def test_a_mapped_base_also_gives_the_leaves_that_are_trained(tmp_path):
    module = mapped(fields=FIELDS.replace("Params", "Frozen"))
    source = publish(tmp_path / "in", tensors(1))
    with module.open_manager(tmp_path / "run", state(2)) as manager:
        started = manager.restore_or_init(base=source).state
    assert_same(started, module.import_weights(source, state(2)).state)


def test_the_command_migrates_and_checks_a_step(project):
    old = state(1)
    old["model"]["table"] = old["model"].pop("embed")
    mapped().save("run", old, step=1)
    project.write(
        "net.py", "from tests.support.published import state\n\ndef make():\n    return state(2)\n"
    )
    history = (
        'version=2, migrations={2: [Rename("model/table", "model/embed")]}, factory="net:make"'
    )
    project.schema(FIELDS, f'mappings={{"hf": [{ENTRIES}]}}, {history}')
    project.ok("lock")
    (project.root / "net.py").unlink()
    project.ok("export", "run", "out", "--schema", "job", "--dtype", "float16")
    assert contents(project.root / "out") == contents(
        publish(project.root / "expected", unskipped(1, np.float16))
    )
    flip_largest_chunk(project.root / "run" / "1")
    assert project.run("export", "run", "bad", "--schema", "job").code == 1
    assert not any(project.root.glob("bad")) and not any(project.root.glob(".schemagen*"))


def test_an_export_tells_of_what_it_cannot_keep(tmp_path):
    with pytest.warns(schemagen.SchemagenWarning, match="stats/maen"):
        mapped(ENTRIES + 'Tensor("x", "stats/maen")').export_weights(tmp_path / "a", state(1))
    infinite = state(1)
    infinite["stats"]["mean"] *= np.inf
    with pytest.raises(schemagen.StateError, match="inf does not fit"):
        mapped().export_weights(tmp_path / "b", infinite, dtype=jnp.float8_e4m3fn)


def test_a_config_follows_a_widened_model(tmp_path):
    source = publish(tmp_path / "in", tensors(1, jnp.bfloat16))
    (source / "config.json").write_text('{"dtype": "bfloat16"}')
    mapped().export_weights(tmp_path / "out", state(2), like=source)
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"dtype": "float32"}


def test_the_command_needs_only_the_frozen_part_of_a_base(project):
    fields = 'head: Params = Params(under="model/conv")\nbody: Frozen = Frozen()\n'
    project.schema(fields, f'mappings={{"hf": [{ENTRIES}]}}')
    project.ok("build")
    tuned = state(1, jnp.bfloat16)
    tuned["model"]["conv"] = jnp.ones((1, 1, 3, 9), jnp.bfloat16)
    project.load().save("run", tuned, step=1)
    publish(project.root / "in", tensors(1))
    project.ok("export", "run", "out", "--schema", "job", "--base", "in")
    project.load().export_weights("live", tuned)
    assert contents(project.root / "out") == contents(project.root / "live")
