"""PEFT adapters, both ways. Each is held against the update that PEFT's own formula gives."""

import json

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import schemagen
from tests.support.project import generate
from tests.support.published import contents, mapped, publish
from tests.support.states import assert_same, files
from tests.weights.test_export import LORA, TUNED, linear, tunable, tune

FIELDS = 'adapters: Params = Params(under="lora")\nbase: Frozen = Frozen(under="model")\n'
ADAPTED = 'Lora("model/{x}", a="lora/{x}/a", b="lora/{x}/b", scale=1.5)'
FUSED = 'Tensor("qkv.weight", "model/{p}", "i (p o) -> i o", p=["q", "k", "v"])'
PARTS = {"q": (4, 6), "k": (4, 2), "v": (4, 2)}
STACKED = 'Tensor("h.{l}.weight", "model/w", "o i -> l i o")'
# For each layout: the entry, the kernels' shapes, and how many of their axes count layers.
LAYOUTS = {
    "linear": ('Tensor("fc.weight", "model/w", "o i -> i o")', {"w": (4, 4)}, 0),
    "fan_in_fan_out": ('Tensor("fc.weight", "model/w")', {"w": (4, 4)}, 0),
    "embedding": ('Tensor("wte.weight", "model/embedding")', {"embedding": (7, 4)}, 0),
    "fused": (FUSED, PARTS, 0),
    "fused_by_head": (
        'Tensor("qkv.weight", "model/{p}", "(h p k) i -> i h k", p=["q", "k"])',
        {"q": (4, 2, 3), "k": (4, 2, 1)},
        0,
    ),
    "scanned_rotary": (
        'Tensor("h.{l}.q.weight", "model/w", "(h two half) d -> l d h (half two)", two=2)',
        {"w": (3, 5, 2, 6)},
        1,
    ),
    "joined": (
        'Tensor("{p}.weight", "model/w", "o i -> i (p o)", p=["gate", "up"])',
        {"w": (4, 6)},
        0,
    ),
}


def random_state(seed, shapes, batch=0, rank=2, dtype="float32"):
    rng = np.random.default_rng(seed)
    state = {"model": {}, "lora": {}}
    for name, shape in shapes.items():
        state["model"][name] = rng.standard_normal(shape, "f4")
        a = rng.standard_normal((*shape[: batch + 1], rank))
        b = rng.standard_normal((*shape[:batch], rank, *shape[batch + 1 :]))
        state["lora"][name] = {"a": a.astype(dtype), "b": b.astype(dtype)}
    return jax.tree.map(jnp.asarray, state)


def export_base(module, folder, state):
    module.export_weights(folder, state | {"lora": jax.tree.map(jnp.zeros_like, state["lora"])})
    return folder


def updates(folder):
    """What PEFT adds to each tensor."""
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    found = {}
    for module in config["target_modules"]:
        rank = config.get("rank_pattern", {}).get(module, config["r"])
        alpha = config.get("alpha_pattern", {}).get(module, config["lora_alpha"])
        prefix = f"base_model.model.{module}.lora_"
        if prefix + "embedding_A" in tensors:
            update = (tensors.pop(prefix + "embedding_B") @ tensors.pop(prefix + "embedding_A")).T
        else:
            assert len(tensors[prefix + "A.weight"]) == rank
            update = tensors.pop(prefix + "B.weight") @ tensors.pop(prefix + "A.weight")
            if config.get("fan_in_fan_out"):
                update = update.T
        found[f"{module}.weight"] = alpha / rank * update
    assert not tensors
    return found


def assert_merges_alike(module, state, base, adapter, out):
    module.export_weights(out, state)
    merged, before = load_file(out / "model.safetensors"), load_file(base / "model.safetensors")
    expected = updates(adapter)
    assert expected.keys() == merged.keys()
    for name, update in expected.items():
        np.testing.assert_allclose(merged[name], before[name] + update, atol=1e-5)


def write_adapter(folder, modules, rank=2, **config):
    """`modules` has the inputs and outputs of each."""
    rng = np.random.default_rng(5)
    tensors = {}
    for module, (inputs, outputs) in modules.items():
        prefix = f"base_model.model.{module}"
        tensors[f"{prefix}.lora_A.weight"] = rng.standard_normal((rank, inputs), "f4")
        tensors[f"{prefix}.lora_B.weight"] = rng.standard_normal((outputs, rank), "f4")
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": rank, "lora_alpha": 1.5 * rank, "target_modules": [*modules]}
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_has_the_update_of_a_merge_and_comes_back(layout, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"architectures": ["NetForCausalLM"]}')
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    entry, shapes, batch = LAYOUTS[layout]
    module = mapped(f"{entry}, {ADAPTED}", FIELDS)
    state, adapter = random_state(1, shapes, batch), tmp_path / "adapter"
    base = export_base(module, tmp_path / "base", state)
    module.export_weights(adapter, state, adapter=True, like="hf://org/name@v1")

    assert files(adapter).keys() == {"adapter_config.json", "adapter_model.safetensors"}
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/name", "v1")
    assert config["auto_mapping"] == {
        "base_model_class": "NetForCausalLM",
        "parent_library": "transformers",
    }
    assert_merges_alike(module, state, base, adapter, tmp_path / "merged")
    restored = module.import_weights(base, random_state(2, shapes, batch), adapter=adapter)
    assert_same(restored.state, state)
    assert not restored.report.initialized


def test_the_parts_of_a_fused_tensor_share_the_factor_of_its_inputs(tmp_path):
    module = mapped(f"{FUSED}, {ADAPTED}", FIELDS)
    base = export_base(module, tmp_path / "base", random_state(1, PARTS))
    adapter = write_adapter(tmp_path / "adapter", {"qkv": (4, 10)}, fan_in_fan_out=True)
    state = module.import_weights(base, random_state(2, PARTS), adapter=adapter).state
    assert_merges_alike(module, state, base, adapter, tmp_path / "merged")

    without_key = random_state(2, PARTS)
    del without_key["lora"]["k"]
    larger = write_adapter(tmp_path / "larger", {"qkv": (4, 10)}, rank=6)
    for target, folder in [(without_key, adapter), (random_state(2, PARTS), larger)]:
        with pytest.raises(schemagen.MismatchError, match="needs one Lora of rank"):
            module.import_weights(base, target, adapter=folder)


@pytest.fixture
def load(tmp_path):
    """Imports an adapter for one kernel of 4 inputs and 6 outputs, whose Lora has the scale 1."""
    entries = 'Tensor("fc.weight", "model/w", "o i -> i o"), ' + ADAPTED.replace(", scale=1.5", "")
    module = mapped(entries, FIELDS)
    base = publish(tmp_path / "base", {"fc.weight": linear(1)["fc.weight"]})

    def load(modules=None, rank=2, **config):
        config = {"lora_alpha": rank} | config
        folder = write_adapter(tmp_path / "adapter", modules or {"fc": (4, 6)}, rank, **config)
        return module.import_weights(base, random_state(2, {"w": (4, 6)}), adapter=folder).state

    return load


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ({"lora_alpha": 8}, r"needs `scale=4\.0`"),
        ({"use_rslora": True}, r"needs `scale=1\.414"),
        ({"alpha_pattern": {"f.": 6}}, r"needs `scale=3\.0`"),
        ({"rank": 4, "lora_alpha": 8}, r"with rank 4, and give its Lora `scale=2\.0`"),
        ({"r": 3}, "a rank of 3"),
        ({"fan_in_fan_out": True}, "fan_in_fan_out"),
        ({"modules": {"fc": (4, 6), "other": (4, 4)}}, "other.lora_A.weight: no Lora entry"),
        ({"modules": {"other": (4, 4)}, "target_modules": ["fc"]}, "fc: the adapter targets it"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(load, config, says):
    with pytest.raises(schemagen.MismatchError, match=says):
        load(**config)


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"modules_to_save": ["head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"target_parameters": ["experts"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"a_later_feature": {"size": 1}},
    ],
    ids=lambda config: min(config),
)
def test_a_feature_that_is_not_read_is_refused_by_name(load, config):
    with pytest.raises(schemagen.UsageError, match=f"{min(config)}: "):
        load(**config)


@pytest.mark.parametrize(
    "config", [{"r": 0}, {"lora_alpha": "8"}, {"rank_pattern": [1]}, {"rank_pattern": {"(": 2}}]
)
def test_a_malformed_config_is_damage(load, config):
    with pytest.raises(schemagen.DamageError, match=r"adapter_config\.json"):
        load(**config)


def test_patterns_and_settings_that_are_off_are_honoured(load, tmp_path):
    state = load(r=16, rank_pattern={"fc": 2}, use_dora=False, bias="none", modules_to_save=None)
    stored = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    expected = stored["base_model.model.fc.lora_B.weight"].T
    np.testing.assert_array_equal(state["lora"]["w"]["b"], expected)


def test_rounding_needs_a_cast_and_a_stack_needs_every_layer(tmp_path):
    module, shapes = mapped(f"{STACKED}, {ADAPTED}", FIELDS), {"w": (2, 4, 6)}
    base = export_base(module, tmp_path / "base", random_state(1, shapes, 1))
    partial = write_adapter(tmp_path / "partial", {"h.0": (4, 6)})
    with pytest.raises(schemagen.MismatchError, match="has only some"):
        module.import_weights(base, random_state(2, shapes, 1), adapter=partial)
    with pytest.raises(schemagen.CheckpointNotFoundError, match="no adapter"):
        module.import_weights(base, random_state(2, shapes, 1), adapter=base)

    adapter = write_adapter(tmp_path / "adapter", {"h.0": (4, 6), "h.1": (4, 6)})
    narrow = random_state(2, shapes, 1, dtype="float16")
    with pytest.raises(schemagen.MismatchError, match="if rounding is meant"):
        module.import_weights(base, narrow, adapter=adapter)
    rounding = mapped(f'{STACKED}, {ADAPTED}, Cast("lora", "float16")', FIELDS)
    state = rounding.import_weights(base, narrow, adapter=adapter).state
    stored = load_file(adapter / "adapter_model.safetensors")["base_model.model.h.1.lora_A.weight"]
    np.testing.assert_array_equal(state["lora"]["w"]["a"][1], stored.T.astype("float16"))


@pytest.mark.parametrize(
    ("entries", "says"),
    [
        ('Tensor("w", "model/w")', "the `weight` of a module"),
        ('Tensor("a.weight", "model/w"), Tensor("b.weight", "model/w")', "tied"),
        ('Tensor("a.weight", "model/w"), Pad("model/w", 3)', "can only be merged"),
        ('Tensor("a.weight", "model/w", "(a c) (b d) -> (a b) (c d)", a=2, c=2)', "mixes"),
    ],
)
def test_what_peft_cannot_express_is_not_exported(entries, says, tmp_path):
    module = mapped(f"{entries}, {ADAPTED}", FIELDS)
    with pytest.raises(schemagen.MismatchError, match=says):
        module.export_weights(tmp_path, random_state(1, {"w": (4, 4)}), adapter=True)
    assert not files(tmp_path)


def test_a_run_starts_from_an_adapter_and_the_command_exports_one(project):
    project.schema(TUNED, f'mappings={{"hf": [{LORA}]}}')
    project.ok("build")
    module, root = project.load(), project.root
    source = publish(root / "in", linear(1))
    tuned = tune(module.import_weights(source, tunable).state)
    module.save(root / "run", tuned)
    module.export_weights(root / "live", tuned, adapter=True)
    project.ok("export", "run", "out", "--schema", "job", "--adapter")
    assert contents(root / "out") == contents(root / "live")
    assert project.run("export", "run", "out", "--schema", "job", "--adapter").code

    start = schemagen.Base(source, adapter=root / "out")
    with module.open_manager(root / "next", lambda: tunable(1)) as manager:
        assert_same(manager.restore_or_init(init_from=start).state["model"], tuned["model"])
    with module.open_manager(root / "other", tunable) as manager:
        assert_same(manager.restore_or_init(base=start).state["model"], tuned["model"])
    with (
        module.open_manager(root / "third", tunable) as manager,
        pytest.raises(schemagen.UsageError, match="goes with published weights"),
    ):
        manager.restore_or_init(init_from=schemagen.Base(root / "run", adapter=root / "out"))


def test_an_adapter_names_no_local_base_and_leaves_no_trained_head_behind(tmp_path):
    entry, shapes, _ = LAYOUTS["linear"]
    module = mapped(
        f'{entry}, {ADAPTED}, Tensor("head", "head")',
        FIELDS + 'head: Params = Params(under="head")',
    )
    state = random_state(1, shapes) | {"head": jnp.ones(2)}
    base = export_base(module, tmp_path / "base", state)
    with pytest.raises(schemagen.MismatchError, match="merged weights") as refusal:
        module.export_weights(tmp_path / "out", state, adapter=True, like=base)
    assert refusal.value.problems == ("head",) and not (tmp_path / "out").exists()
    module.export_weights(tmp_path / "out", state, adapter=True, like=base, leave_out=["head"])
    assert str(tmp_path) not in (tmp_path / "out/adapter_config.json").read_text()


def test_a_base_layer_that_peft_saved_must_equal_the_base(tmp_path):
    entry, shapes, _ = LAYOUTS["linear"]
    module = mapped(f"{entry}, {ADAPTED}", FIELDS)
    base = export_base(module, tmp_path / "base", random_state(1, shapes))
    adapter = write_adapter(tmp_path / "adapter", {"fc": (4, 4)}, a_later_setting=None)
    file, weight = (
        adapter / "adapter_model.safetensors",
        load_file(base / "model.safetensors")["fc.weight"],
    )
    factors = load_file(file)
    save_file(
        factors | {"base_model.model.fc.base_layer.weight": weight.astype(jnp.bfloat16)}, file
    )
    state = module.import_weights(base, random_state(2, shapes), adapter=adapter).state
    save_file(factors | {"base_model.model.fc.base_layer.weight": weight + 1}, file)
    with pytest.raises(schemagen.MismatchError, match=r"differs from the base's fc\.weight"):
        module.import_weights(base, random_state(2, shapes), adapter=adapter)
    save_file(factors, file)
    assert_merges_alike(module, state, base, adapter, tmp_path / "merged")


def test_an_adapter_needs_a_mapping_of_the_adapted_kernels_only(tmp_path):
    job = generate(FIELDS, f'mappings={{"hf": [{LAYOUTS["linear"][0]}, {ADAPTED}]}}')
    state = random_state(1, {"w": (4, 4)})
    state["model"]["norm"] = jnp.ones(4)
    job.export_weights(tmp_path / "out", state, adapter=True)
    factors = state["lora"]["w"]
    assert np.allclose(
        updates(tmp_path / "out")["fc.weight"].T, 1.5 * factors["a"] @ factors["b"], atol=1e-5
    )
