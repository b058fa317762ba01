"""Random trainers, and random changes to their model, optimizer, config and extras."""

import copy
import dataclasses
import json
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from tests.support.states import Bag

OPTIMIZERS = {
    "adam": lambda rate: optax.adam(rate),
    "adamw": lambda rate: optax.adamw(rate),
    "adabelief": lambda rate: optax.adabelief(rate),
    "lion": lambda rate: optax.lion(rate),
    "momentum": lambda rate: optax.sgd(rate, momentum=0.9),
    "clipped": lambda rate: optax.chain(optax.clip(1.0), optax.adam(rate)),
    "injected": lambda rate: optax.inject_hyperparams(optax.adam)(rate),
}
SLOTS = ("mu", "nu", "trace", "ema")


@dataclasses.dataclass
class Design:
    """A trainer as plain data. Each weight and extra has an id, which outlasts a rename."""

    is_nnx: bool
    has_ema: bool
    layers: dict  # By name: [id, rows, dtype]. The id is also the number of columns.
    optimizer: str = "adam"
    rate: float = 0.1
    is_swapped: bool = False  # Whether the pytree `Pair` flattens its second child first.
    config: dict = dataclasses.field(default_factory=dict)
    extras: dict = dataclasses.field(default_factory=dict)  # By name: [id, default or "iterator"].


def random_design(rng):
    return Design(
        is_nnx=rng.random() < 0.4,
        has_ema=rng.random() < 0.6,
        layers={name: [n + 2, 2, "float32"] for n, name in enumerate(["stem", "body", "head"])},
        optimizer=rng.choice(sorted(OPTIMIZERS)),
        config={"seed": 7, "out": "a", "data": {"batch": 32, "name": "c4", "mix": [0.5, 0.5]}},
        extras={"epoch": [1, 0], "losses": [2, []], "data": [3, "iterator"]},
    )


@dataclasses.dataclass
class Pair:
    first: object
    second: object


class SwappedPair(Pair):
    pass


jax.tree_util.register_pytree_node(Pair, lambda x: ((x.first, x.second), ()), lambda _, x: Pair(*x))
jax.tree_util.register_pytree_node(
    SwappedPair, lambda x: ((x.second, x.first), ()), lambda _, x: SwappedPair(*x[::-1])
)


def build(design):
    """The state, in which no value is one that `train` gives."""
    tx = OPTIMIZERS[design.optimizer](design.rate)

    def weights():
        arrays = {
            name: jnp.full((rows, columns), -1, dtype)
            for name, (columns, rows, dtype) in design.layers.items()
        }
        if design.is_nnx:
            return Bag(**{name: Bag(w=nnx.Param(x)) for name, x in arrays.items()})
        pair = (SwappedPair if design.is_swapped else Pair)(-jnp.ones(3), -jnp.ones(3))
        return {"pair": pair, **{name: {"w": x} for name, x in arrays.items()}}

    model = weights()
    state = {"model": model, "step": jnp.int32(0)}
    state["opt"] = nnx.Optimizer(model, tx, wrt=nnx.Param) if design.is_nnx else tx.init(model)
    if design.has_ema:
        state["ema"] = weights()
    return state


def meaning(design, keys):
    """What a leaf is whatever its path, such as the `mu` of weight 3, or None for a counter."""
    names = [jax.tree_util.keystr([key], simple=True) for key in keys]
    slot = next((name for name in names if name in SLOTS), "weight")
    if "pair" in names:
        return f"{slot} of child {int(keys[-1].key) ^ design.is_swapped}"
    for name in set(names) & design.layers.keys():
        return f"{slot} of {design.layers[name][0]}"
    return None


def train(design):
    """The state after one step, with values of its own in each weight and moment."""

    def value(keys, leaf):
        name = meaning(design, keys)
        if name is None:
            return leaf + 1 if jnp.issubdtype(leaf.dtype, jnp.integer) else leaf
        values = np.random.default_rng(zlib.crc32(name.encode())).integers(1, 99, leaf.shape)
        return jnp.asarray(values, leaf.dtype)

    return jax.tree.map_with_path(value, build(design))


def by_meaning(design, state):
    found = {meaning(design, keys): x for keys, x in jax.tree.leaves_with_path(state)}
    return {name: np.asarray(x, np.float32) for name, x in found.items() if name}


class Position:
    """A data iterator that writes a file, as old code's own items do."""

    def __init__(self, value=0):
        self.value = value

    def save(self, folder):
        (folder / "position").write_text(str(self.value))

    def load(self, folder):
        self.value = int((folder / "position").read_text())


def iterators(design):
    return {name: Position() for name, (_, kind) in design.extras.items() if kind == "iterator"}


def trained_extras(design):
    values = {"iterator": Position, "0": lambda n: n, "[]": lambda n: [n], "": lambda n: f"{n}"}
    return {name: values[str(kind)](100 + n) for name, (n, kind) in design.extras.items()}


def source(design):
    """The module that a schema names as `net:make` and `net:config`."""
    return (
        "import json\nfrom tests.support import designs\n"
        f"DESIGN = designs.Design(**json.loads({json.dumps(dataclasses.asdict(design))!r}))\n"
        "def make(): return designs.build(DESIGN)\n"
        "def config(): return DESIGN.config\n"
    )


def fields(design):
    lines = [
        'params: Params = Params(under="model")',
        'opt: OptState = OptState(under="opt", of="model")',
        'step: Step = Step(under="step")',
    ]
    if design.has_ema:
        lines.append('ema: Params = Params(under="ema")')
    for name, (_, kind) in design.extras.items():
        declared = f"Extra[{type(kind).__name__}] = Extra(default={kind!r})"
        lines.append(f"{name}: {'Extra = Extra()' if kind == 'iterator' else declared}")
    return "\n".join(lines) + "\n"


def _rename(mapping, rng, new):
    mapping[new] = mapping.pop(rng.choice(sorted(mapping)))


def _set(holder, key, value):
    holder[key] = value


def _some(mapping, rng):
    return mapping[rng.choice(sorted(mapping))]


# The changes that any checkpoint shows.
OF_LEAVES_AND_EXTRAS = {
    "rename a layer": lambda d, rng: _rename(d.layers, rng, "renamed"),
    "add a layer": lambda d, rng: _set(d.layers, "added", [9, 2, "float32"]),
    "drop a layer": lambda d, rng: d.layers.pop(rng.choice(sorted(d.layers))),
    "grow a layer": lambda d, rng: _set(d.layers.get("body", {}), 1, 5),
    "cast a layer": lambda d, rng: _set(d.layers.get("head", {}), 2, "bfloat16"),
    "rename an extra": lambda d, rng: _rename(d.extras, rng, "moved"),
    "drop an extra": lambda d, rng: d.extras.pop(rng.choice(sorted(d.extras))),
    "drop all extras": lambda d, rng: d.extras.clear(),
    "add a value": lambda d, rng: _set(d.extras, "note", [4, ""]),
    "add an iterator": lambda d, rng: _set(d.extras, "more", [5, "iterator"]),
    "make a value an iterator": lambda d, rng: _set(d.extras, "epoch", [6, "iterator"]),
}
# The changes that only a manifest shows.
OF_THE_MANIFEST = {
    "change the optimizer": lambda d, rng: setattr(d, "optimizer", rng.choice(sorted(OPTIMIZERS))),
    "change the rate": lambda d, rng: setattr(d, "rate", 0.2),
    "reorder a pytree": lambda d, rng: setattr(d, "is_swapped", True),
    "change a default": lambda d, rng: _set(d.config, "seed", 8),
    "change a list": lambda d, rng: _set(d.config, "data", {"batch": 32, "name": "c4", "mix": [1]}),
    "change a free key": lambda d, rng: _set(d.config, "out", "b"),
    "add a key": lambda d, rng: _set(d.config, "clip", 1.5),
    "drop a key": lambda d, rng: d.config.pop(rng.choice(sorted(d.config))),
    "rename a key": lambda d, rng: _rename(d.config, rng, "other"),
}
CHANGES = OF_LEAVES_AND_EXTRAS | OF_THE_MANIFEST


def changed(design, names, rng):
    design = copy.deepcopy(design)
    for name in sorted(names, key=lambda name: name == "drop all extras"):
        CHANGES[name](design, rng)
    return design
