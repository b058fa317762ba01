"""Imports SmolLM2 beside a hand-written loop, in fresh processes that alternate.

python -m benchmarks.weights
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from benchmarks.sizes import sized
from benchmarks.tables import heading, row
from benchmarks.worker import Result, measure
from examples.published.llama import SOURCE, Config, make_state
from generated import llama


def by_hand(folder: Path) -> Any:
    """The converter that a team would write, with no check of any kind."""
    state, config = nnx.eval_shape(make_state), Config()
    model, size = state["model"], config.head_size
    blocks, attn = model.blocks, model.blocks.attn

    def rotary(w: np.ndarray) -> np.ndarray:
        halves = w.reshape(-1, 2, size // 2, config.width)
        return halves.transpose(3, 0, 2, 1).reshape(config.width, -1, size)

    stacked = [
        ("input_layernorm", blocks.attn_norm.scale, np.asarray),
        ("post_attention_layernorm", blocks.mlp_norm.scale, np.asarray),
        ("self_attn.q_proj", attn.query.kernel, rotary),
        ("self_attn.k_proj", attn.key.kernel, rotary),
        ("self_attn.v_proj", attn.value.kernel, lambda w: w.T.reshape(config.width, -1, size)),
        ("self_attn.o_proj", attn.out.kernel, lambda w: w.T.reshape(-1, size, config.width)),
        ("mlp.gate_proj", blocks.mlp.gate.kernel, np.transpose),
        ("mlp.up_proj", blocks.mlp.up.kernel, np.transpose),
        ("mlp.down_proj", blocks.mlp.down.kernel, np.transpose),
    ]
    with safe_open(folder / "model.safetensors", "numpy") as file:
        read = file.get_tensor
        model.embed.embedding.set_value(jax.device_put(read("model.embed_tokens.weight")))
        model.norm.scale.set_value(jax.device_put(read("model.norm.weight")))
        for name, leaf, convert in stacked:
            layers = [convert(read(f"model.layers.{n}.{name}.weight")) for n in range(config.depth)]
            leaf.set_value(jax.device_put(np.stack(layers)))
    return state


def with_schemagen(folder: Path) -> Any:
    return llama.import_weights(folder, make_state).state


PEERS = {"schemagen": with_schemagen, "hand": by_hand}


def work(peer: str, folder: Path) -> Result:
    """From nothing to a usable state, so both sides trace the factory."""
    jax.block_until_ready(jax.numpy.zeros(1))
    return measure(("seconds", lambda: jax.block_until_ready(nnx.state(PEERS[peer](folder)))))


def model_mebibytes(folder: Path) -> float:
    """Also checks that both sides build the same state, and brings the file into the page cache."""
    ours, theirs = (jax.tree.leaves(nnx.state(load(folder))) for load in PEERS.values())
    for a, b in zip(ours, theirs, strict=True):
        if (a.dtype, a.shape, a.tobytes()) != (b.dtype, b.shape, b.tobytes()):
            sys.exit("The two sides build different states.")
    return sum(leaf.nbytes for leaf in ours) / 2**20


def compare(rounds: int) -> None:
    folder = Path(hf_hub_download(SOURCE.removeprefix("hf://"), "model.safetensors")).parent
    size = model_mebibytes(folder)
    samples: dict[str, list[Result]] = {peer: [] for peer in PEERS}
    for number in range(rounds):
        for peer in list(PEERS)[:: -1 if number % 2 else 1]:
            command = [sys.executable, "-m", "benchmarks.weights", "--worker", peer, str(folder)]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            samples[peer].append(result)
            figures = f"{result['seconds']:.2f} s, {result['memory']:.0f} MiB"
            print(f"Round {number + 1}, {peer}: {figures}", file=sys.stderr)

    def median(peer: str, figure: str) -> float:
        return statistics.median(result[figure] for result in samples[peer])

    heading("Reference")
    seconds, memory = median("schemagen", "seconds"), median("schemagen", "memory")
    row("Import SmolLM2, against a hand-written loop", seconds, median("hand", "seconds"))
    row("Its peak memory, against the model's bytes", memory, size, unit="MiB")
    print(f"\nThe loop peaks at {median('hand', 'memory'):.0f} MiB, with the file that it maps.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=sized(5, 1))
    parser.add_argument("--worker", nargs=2, metavar=("PEER", "FOLDER"), help="one measurement")
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(work(args.worker[0], Path(args.worker[1]))))
    else:
        compare(args.rounds)
