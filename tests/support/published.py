"""A small published model, a state for it, and a converter that shares no code with schemagen."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

from tests.support.project import generate

LAYERS, WIDTH = 12, 8  # Over ten layers, so that their order is numeric and not alphabetic.
FIELDS = 'params: Params = Params(under="model")\nstats: Aux = Aux(under="stats")\n'
ENTRIES = """
Tensor("embed.weight", "model/embed"),
Tensor("h.{l}.{p}_proj.weight", "model/{p}", "(h two half) d -> d l h (half two)", p={"q": "query", "k": "key"}, two=2),
Tensor("h.{l}.qkv.weight", "model/blocks/{l}/{p}", "(p h k) d -> d h k", p=["q", "k", "v"]),
Tensor("conv.weight", "model/conv", "o i h w -> h w i o"),
Tensor("bn.running_{v}", "stats/{v}"),
Skip("h.{l}.mask"),
"""


def mapped(entries=ENTRIES, fields=FIELDS, options=""):
    return generate(fields, f'mappings={{"hf": [{entries}]}}, {options}')


def tensors(seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = {"embed.weight": (10, WIDTH), "conv.weight": (4, 3, 2, 2), "bn.running_mean": (4,)}
    for n in range(LAYERS):
        shapes |= {f"h.{n}.{p}_proj.weight": (16, WIDTH) for p in "qk"}
        shapes |= {f"h.{n}.qkv.weight": (16, WIDTH), f"h.{n}.mask": (2, 2)}
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def by_hand(files):
    def interleaved(weight):
        heads = weight.T.reshape(WIDTH, 4, 4)
        return heads[..., [0, 2, 1, 3]]

    def stacked(p):
        return np.stack([interleaved(files[f"h.{n}.{p}_proj.weight"]) for n in range(LAYERS)], 1)

    def block(fused):
        parts = zip("qkv", np.split(fused, [8, 12]), strict=True)
        return {p: x.T.reshape(WIDTH, -1, 2) for p, x in parts}

    model = {
        "embed": files["embed.weight"],
        "query": stacked("q"),
        "key": stacked("k"),
        "blocks": [block(files[f"h.{n}.qkv.weight"]) for n in range(LAYERS)],
        "conv": files["conv.weight"].transpose(2, 3, 1, 0),
    }
    return {"model": model, "stats": {"mean": files["bn.running_mean"]}}


def state(seed, dtype=np.float32):
    return jax.tree.map(jnp.asarray, by_hand(tensors(seed, dtype)))


def publish(folder, files, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    if shards == 1:
        save_file(files, folder / "model.safetensors")
        return folder
    weight_map = {name: f"part{n % shards}.safetensors" for n, name in enumerate(files)}
    for shard in set(weight_map.values()):
        save_file({k: v for k, v in files.items() if weight_map[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def contents(folder):
    """The type, shape and bytes of every tensor in a folder."""
    found = (x for file in folder.glob("*.safetensors") for x in deserialize(file.read_bytes()))
    return {name: (x["dtype"], x["shape"], bytes(x["data"])) for name, x in found}
