"""Variable types by name, so that they can be reasoned about without importing Flax."""

from collections.abc import Mapping, Set

# For each type, every name that selects it: its own, its bases', and any alias.
Lineage = Mapping[str, Set[str]]

ARRAY = "array"  # A leaf that is no Variable.
BARE_ARRAY = "bare array"  # One that Flax loses under a transform.

# Flax's own types, each with its base. A test keeps this true.
_NNX_BASES = {
    "nnx.BatchStat": "nnx.Variable",
    "nnx.Cache": "nnx.Variable",
    "nnx.Intermediate": "nnx.Variable",
    "nnx.LoRAParam": "nnx.Param",
    "nnx.OptArray": "nnx.OptState",
    "nnx.OptState": "nnx.Variable",
    "nnx.OptVariable": "nnx.OptState",
    "nnx.Param": "nnx.Variable",
    "nnx.Perturbation": "nnx.Intermediate",
    "nnx.RngCount": "nnx.RngState",
    "nnx.RngKey": "nnx.RngState",
    "nnx.RngState": "nnx.Variable",
    "nnx.metrics.MetricState": "nnx.Variable",
}


def _ancestry(name: str) -> frozenset[str]:
    names = {name}
    while name in _NNX_BASES:
        name = _NNX_BASES[name]
        names.add(name)
    return frozenset(names)


NNX_LINEAGE: Lineage = {name: _ancestry(name) for name in ("nnx.Variable", *_NNX_BASES)}
_BY_CLASS_NAME = {name.rpartition(".")[2]: name for name in NNX_LINEAGE}


def canonical_name(dotted: str) -> str:
    """Names Flax's types `nnx.Param`, wherever a version of Flax defines them."""
    if not dotted.startswith(("flax.nnx.", "nnx.")):
        return dotted
    _, _, name = dotted.rpartition(".")
    return _BY_CLASS_NAME.get(name, dotted)


def class_name(cls: type) -> str:
    return canonical_name(f"{cls.__module__}.{cls.__qualname__}")


def is_a(lineage: Lineage, name: str, base: str) -> bool:
    return name == base or base in lineage.get(name, ())
