"""No leaf is dropped without a word."""

import collections
import dataclasses
import enum
import random
import re
import tempfile
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st

import schemagen
from tests.support import linen
from tests.support.project import FIELDS, generate
from tests.support.states import Bag, bits, other_seed, trained


class Pair(NamedTuple):
    a: Any
    b: Any


@struct.dataclass
class Record:
    a: Any
    b: Any


@struct.dataclass
class Scale:
    value: float


@dataclasses.dataclass
class Plain:
    array: Any


class Plateau:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self):
        return self.rate

    def __repr__(self):
        return f"Plateau({self.rate})"


class Phase(enum.IntEnum):
    WARM = 1
    COOL = 2


def drawn(generator):
    """Midway through a pair of normals, or of 32-bit words."""
    if isinstance(generator, random.Random):
        generator.gauss()
    elif isinstance(generator, np.random.RandomState):
        generator.normal()
    else:
        generator.integers(9, dtype=np.uint32)
    return generator


def draws(generator):
    if isinstance(generator, random.Random):
        return [generator.gauss(), generator.random()]
    if isinstance(generator, np.random.RandomState):
        return [generator.normal(), generator.random()]
    return [generator.integers(2**32, dtype=np.uint32), generator.random()]


GENERATORS = {
    "pcg": np.random.default_rng,
    "philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "sfc": lambda seed: np.random.Generator(np.random.SFC64(seed)),
    "twister": lambda seed: np.random.Generator(np.random.MT19937(seed)),
    "legacy": np.random.RandomState,
    "python": random.Random,
}
STATE = {
    "array": lambda seed: jnp.full(2, seed, jnp.bfloat16),
    "key": jax.random.key,
    "host": lambda seed: np.full(2, seed << 40),
    "scalar": np.float32,
    "int": lambda seed: seed << 40,
    "float": lambda seed: seed / 3,
    "complex": lambda seed: seed / 3j,
    "bool": lambda seed: seed == 1,
    "variable": lambda seed: nnx.Param(jnp.full(2, seed)),
    **{name: lambda seed, make=make: drawn(make(seed)) for name, make in GENERATORS.items()},
}
STRUCTURE = {
    "none": lambda seed: None,
    "string": str,
    "function": lambda seed: (jax.nn.relu, np.tanh, lambda x: x)[seed],
    "graphdef": lambda seed: nnx.graphdef(Bag(size=seed)),
    "optax": lambda seed: optax.MultiSteps(optax.sgd(0.1), seed),
}
OTHER = {
    "deque": lambda seed: collections.deque([seed]),
    "object": lambda seed: Plain(np.full(2, seed)),
    "masked": lambda seed: np.ma.masked_equal([1, 2], seed),
    "enum": Phase,
    "scheduler": Plateau,
    "huge": lambda seed: seed << 70,
}
# How to build each from two children, and how to get one back.
CONTAINERS = {
    "dict": (lambda a, b: {"a": a, "b": b}, "ab"),
    "ordered": (lambda a, b: collections.OrderedDict(b=b, a=a), "ab"),
    "frozen": (lambda a, b: FrozenDict(a=a, b=b), "ab"),
    "list": (lambda a, b: [a, b], (0, 1)),
    "tuple": (lambda a, b: (a, b), (0, 1)),
    "namedtuple": (Pair, "ab"),
    "dataclass": (Record, "ab"),
    "module": (lambda a, b: Bag(a=nnx.data(a), b=nnx.data(b)), "ab"),
    "nnx list": (lambda a, b: nnx.List([nnx.data(a), nnx.data(b)]), (0, 1)),
}
MAKERS = STATE | STRUCTURE | OTHER


def nest(inner):
    return st.tuples(st.sampled_from(list(CONTAINERS)), inner, inner)


LEAVES = st.sampled_from([*STATE, *STATE, *STRUCTURE, *OTHER])


class Found(NamedTuple):
    path: str
    kind: str
    leaf: object


def build(plan, seed):
    """A plan is the name of a leaf, or that of a container with the plans of its two children."""
    if isinstance(plan, str):
        return MAKERS[plan](seed)
    container, first, second = plan
    make, _ = CONTAINERS[container]
    return make(build(first, seed), build(second, seed))


def walk(plan, state, path=()):
    if isinstance(plan, str):
        yield Found("/".join(path), plan, state)
        return
    container, *children = plan
    _, keys = CONTAINERS[container]
    by_name = container in ("namedtuple", "dataclass", "module")
    for inner, key in zip(children, keys, strict=True):
        child = getattr(state, key) if by_name else state[key]
        yield from walk(inner, child, (*path, str(key)))


def fingerprint(kind, leaf):
    if kind in GENERATORS:
        return type(leaf), draws(leaf)
    if kind in OTHER:
        return repr(leaf)
    return type(leaf), bits({"": leaf.get_value() if kind == "variable" else leaf})


@pytest.mark.slow
@pytest.mark.floors
@settings(max_examples=250)
@given(plan=nest(st.recursive(LEAVES, nest, max_leaves=4)), live=st.booleans(), skip=st.booleans())
def test_each_leaf_is_exact_or_ephemeral_or_structure_or_named(plan, live, skip):
    plan = (plan[0], plan[1], ("tuple", plan[2], "array"))
    leaves = list(walk(plan, build(plan, 1)))
    ephemeral = leaves[0].path if skip else None
    job = generate(
        "all: Aux = Aux()\n" + f"skip: Ephemeral = Ephemeral(under={ephemeral!r})" * skip
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            job.save(folder, build(plan, 1), step=1)
        except schemagen.StateError as error:
            named = {problem.split()[0] for problem in error.problems}
            assert named and named <= {p for p, kind, _ in leaves if kind in OTHER} - {ephemeral}
            return
        said = {line.split()[0] for w in caught for line in str(w.message).splitlines()[1:]}
        restored = job.restore(folder, build(plan, 2) if live else lambda: build(plan, 2)).state

    rows = zip(leaves, walk(plan, restored), walk(plan, build(plan, 2)), strict=True)
    for (path, kind, saved), (_, _, actual), (_, _, initial) in rows:
        if kind in STRUCTURE:
            assert path not in said and type(actual) is type(initial)
            assert kind != "string" or actual == initial
        else:
            assert path not in said or kind in OTHER
            expected = initial if path == ephemeral or path in said else saved
            assert fingerprint(kind, actual) == fingerprint(kind, expected), path


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_generator_in_the_extras_or_on_a_module_gives_the_same_next_draw(module, tmp_path, make):
    state = trained()
    state["model"].shuffler = drawn(make(1))
    module.save(tmp_path, state, extras={"rng": drawn(make(2))})
    target, given = other_seed(), make(9)
    target["model"].shuffler = held = make(9)
    assert module.restore(tmp_path, target, extras={"rng": given}).extras["rng"] is given
    assert (draws(held), draws(given)) == (draws(drawn(make(1))), draws(drawn(make(2))))


def test_one_algorithm_never_loads_into_another(tmp_path):
    job, other = generate("all: Aux = Aux()"), np.random.Generator(np.random.PCG64DXSM(0))
    job.save(tmp_path, [np.random.default_rng(0)], step=1, extras={"rng": np.random.default_rng(0)})
    with pytest.raises(schemagen.MismatchError, match="0/PCG64DXSM"):
        job.restore(tmp_path, [other])
    with pytest.raises(schemagen.MismatchError, match="it is a PCG64DXSM"):
        job.restore(tmp_path, [np.random.default_rng(1)], extras={"rng": other})


def test_numbers_in_a_pytree_beside_modules(tmp_path):
    job = generate(FIELDS + 'more: Aux = Aux(under=["scale", "linen"])')
    job.save(
        tmp_path, trained() | {"scale": Scale(512.0), "linen": linen.linen_state().replace(step=7)}
    )
    state = job.restore(
        tmp_path, lambda: other_seed() | {"scale": Scale(1024.0), "linen": linen.linen_state(9)}
    ).state
    assert (state["scale"], state["linen"].step, type(state["linen"].step)) == (
        Scale(512.0),
        7,
        int,
    )


LOST = {
    "a number without a selector": ('state["scale"] = Scale(1.0)', "scale/value", "scale: Aux"),
    "a deque": ('state["replay"] = collections.deque()', "replay", 'Ephemeral(under="replay")'),
    "an object": ('state["model"].stats = Plain(np.ones(2))', "model/stats", "make a pytree"),
    "an appended array": ('state["model"].log = []; state["model"].log.append(np.ones(2))', "model/log/0", "Ephemeral"),
}  # fmt: skip


@pytest.mark.parametrize("case", LOST)
def test_what_cannot_be_saved_is_refused_until_it_is_declared_ephemeral(project, case):
    change, path, mend = LOST[case]
    source = f"from {__name__} import *\nfrom tests.support.states import make_state\ndef make():\n    state = make_state()\n    {change}\n    return state"
    exec(source, namespace := {})
    project.write("model.py", source)
    project.schema(options='factory="model:make"')
    project.ok("build")
    make = namespace["make"]
    refusals = (schemagen.StateError, schemagen.RoutingError)
    with pytest.raises(refusals, match=f"(?s){path}.*{re.escape(mend)}"):
        project.load().open_manager("run", make)

    project.schema(FIELDS + f'gone: Ephemeral = Ephemeral(under="{path}")', 'factory="model:make"')
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    project.load().save("run", make(), step=3)


def test_where_no_release_dropped_it_it_is_an_error(tmp_path):
    with pytest.raises(
        schemagen.StateError, match=r'b holds a value \(deque\).*Ephemeral\(under="b"\)'
    ):
        generate('a: Aux = Aux(under="a")').save(
            tmp_path / "run", Pair(1, collections.deque()), step=1
        )
    assert not (tmp_path / "run").exists()


def test_a_callable_that_counts_in_a_container_is_no_structure(tmp_path):
    class Plateau:
        def __init__(self):
            self.losses = []

        def __call__(self, loss):
            self.losses.append(loss)

    state = {"w": np.ones(2), "scheduler": Plateau()}
    with pytest.raises(schemagen.StateError, match="scheduler"):
        generate("all: Aux = Aux()").save(tmp_path, state, step=1)
