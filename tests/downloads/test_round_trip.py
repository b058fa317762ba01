"""Real published weights, downloaded by name: `make weights`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
from huggingface_hub import hf_hub_download

import generated.gpt2
import generated.llama
import generated.resnet
from examples import finetune
from examples.published import gpt2, llama, resnet
from tests.support.processes import run_benchmark
from tests.support.published import mapped


def tensors(file):
    """Each tensor's dtype, shape and bytes, by name."""
    return dict(safetensors.deserialize(Path(file).read_bytes()))


def differing(folder, source):
    ours = tensors(folder / "model.safetensors")
    theirs = tensors(hf_hub_download(source.removeprefix("hf://"), "model.safetensors"))
    assert ours.keys() == theirs.keys()
    return {name for name in theirs if ours[name] != theirs[name]}


@pytest.mark.parametrize(
    ("schema", "example"),
    [(generated.gpt2, gpt2), (generated.llama, llama), (generated.resnet, resnet)],
    ids=["gpt2", "llama", "resnet"],
)
def test_import_then_export_gives_the_same_bytes(schema, example, tmp_path):
    restored = schema.import_weights(example.SOURCE, example.make_state)
    assert not restored.report.initialized and not restored.report.cast
    schema.export_weights(tmp_path / "out", restored.state, like=example.SOURCE)
    assert not differing(tmp_path / "out", example.SOURCE)


def test_a_killed_fine_tune_resumes_and_exports_merged_weights(tmp_path):
    run = tmp_path / "run"
    command = [sys.executable, "-m", "examples.finetune", str(run), "--steps=8", "--every=2"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True).stdout

    first, second = map(int, re.findall(r"Starting at step (\d+)", output))
    assert first == 0 < second < 8
    before, after = re.findall(r"^(?:Before|After): (.*)", output, re.MULTILINE)
    assert finetune.PROMPT in before and finetune.PROMPT in after and before != after
    adapted = {
        f"transformer.h.{n}.attn.{name}.weight" for n in range(6) for name in ("c_attn", "c_proj")
    }
    assert differing(run / "merged", gpt2.SOURCE) == adapted

    tuned = generated.gpt2_lora.import_weights(
        gpt2.SOURCE, finetune.make_state, adapter=run / "adapter"
    )
    generated.gpt2_lora.export_weights(run / "again", tuned.state, like=gpt2.SOURCE)
    assert tensors(run / "again/model.safetensors") == tensors(run / "merged/model.safetensors")


def test_an_export_brings_the_files_of_a_model_on_the_hub(tmp_path):
    source = "openai/whisper-tiny"
    norm = "model.encoder.layer_norm.weight"
    with safetensors.safe_open(hf_hub_download(source, "model.safetensors"), "numpy") as file:
        skips = [f"Skip({name!r})" for name in file.keys() if name != norm]  # noqa: SIM118
        state = {"model": {"norm": file.get_tensor(norm)}}
    module = mapped(", ".join([f'Tensor("{norm}", "model/norm")', *skips]))
    module.export_weights(tmp_path, state, like=f"hf://{source}")
    for name in ("normalizer.json", "config.json", "tokenizer.json"):
        assert (tmp_path / name).read_bytes() == Path(hf_hub_download(source, name)).read_bytes()
    assert not [file for file in tmp_path.iterdir() if file.suffix in (".bin", ".h5", ".msgpack")]


def test_the_benchmark_runs():
    assert "against a hand-written loop" in run_benchmark("benchmarks.weights")
