"""The parsers of locks and manifests: exact on good input, and safe on any other."""

import dataclasses
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import schemagen
from schemagen.checkpoint import manifest as documents
from schemagen.checkpoint.manifest import Manifest
from schemagen.fields import MAX_BYTES
from schemagen.plan.explain import mismatch_error
from schemagen.plan.inventory import Inventory, Leaf, Metadata
from schemagen.plan.metadata import JAX_FLAGS, config_leaves, declared_leaves, in_config
from schemagen.plan.paths import format_path, parse
from schemagen.plan.planner import Request
from schemagen.plan.resolve import resolve
from schemagen.plan.spec import NNX_ANCESTRY, Collection, ExtraSpec, Role, Spec
from schemagen.schema.locks import UNNAMED, Lock, decode_locks, encode_locks
from schemagen.state.tagged import StoredExtra

LEAVES = (
    Leaf(("m", "a/b"), (2, 3), "float32", "x.Y", "params", Role.PARAMS, ("p", "a/b"), 2**63),
    Leaf(("o", "mu", "a/b"), (2, 3), "float32", "array", "opt", Role.OPT_STATE, ("o",), 0, True),
)
INVENTORY = Inventory(LEAVES, "job", 2, "native")
METADATA = Metadata(
    config=config_leaves({"lr": 0.1, "model": {"a/b": [1, {"c": None}]}}),
    extras=declared_leaves([ExtraSpec("data", True), ExtraSpec("epoch", annotation="int")]),
    names={("o",): "Adam", **in_config({(flag,): "None" for flag in JAX_FLAGS})},
    orders={("m",): ["a", None]},
)
LOCK = Lock(
    dataclasses.replace(INVENTORY, metadata=METADATA),
    {"x.Y": {"x.Y", "nnx.Variable"}, **NNX_ANCESTRY},
    {2: ['Add("m")']},
    "a:b",
    config_from="a:Config",
)
MANIFEST = Manifest(INVENTORY, {"data": StoredExtra("iterator", [{"i": 1}], True)})
SPEC = Spec(
    "job", (Collection("params", Role.PARAMS), Collection("opt", Role.OPT_STATE)), version=2
)

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.just("\ud800"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def encode_lock(lock):
    return encode_locks({UNNAMED: lock})


def read_lock(document):
    data = document if isinstance(document, bytes) else json.dumps(document).encode()
    return decode_locks(data, "the lock")[UNNAMED]


def read_manifest(document):
    """With a matching digest, so that the fuzzer gets past it."""
    body = {key: value for key, value in document.items() if key != "digest"}
    return documents.decode_manifest(body | {"digest": documents.digest(body)}, "the manifest")


def lock_document():
    return json.loads(encode_lock(LOCK))


def manifest_document():
    return json.loads(json.dumps(documents.encode_manifest(MANIFEST)))


BOTH = pytest.mark.parametrize(
    ("read", "make"), [(read_lock, lock_document), (read_manifest, manifest_document)]
)


def test_both_round_trip():
    assert read_lock(lock_document()) == LOCK
    assert documents.decode_manifest(manifest_document(), "") == MANIFEST


@BOTH
def test_weak_false_is_not_weak(read, make):
    document = make()
    document["leaves"][0]["weak"] = False
    assert read(document).inventory.leaves == LEAVES


@given(st.lists(st.text("a/%2F0\n*", max_size=4), max_size=3).map(tuple))
def test_a_path_survives_its_spelling(path):
    assert parse(format_path(path)) == path


def places(node):
    for key in (
        node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    ):
        yield node, key
        yield from places(node[key])


@BOTH
@settings(max_examples=600)
@given(data=st.data())
def test_fuzzed_structure_is_refused_or_can_be_planned_with(read, make, data):
    document = make()
    found = list(places(document))
    node, key = found[data.draw(st.integers(0, len(found) - 1))]
    if data.draw(st.booleans()):
        node[key] = data.draw(JSON)
    else:
        del node[key]
    try:
        plan = resolve(Request(SPEC, read(document).inventory, INVENTORY))
    except schemagen.SchemagenError as error:
        assert str(error)
    else:
        assert len(plan.loads) == 2 or "does not fit" in str(mismatch_error(plan, "It"))


@settings(max_examples=400)
@given(
    at=st.integers(0, len(encode_lock(LOCK))),
    cut=st.integers(0, 9),
    junk=st.binary(max_size=4),
)
def test_fuzzed_bytes(at, cut, junk):
    text = encode_lock(LOCK).encode()
    try:
        lock = read_lock(text[:at] + junk + text[at + cut :])
    except (schemagen.DamageError, schemagen.VersionError) as error:
        assert "the lock" in str(error)
    else:
        assert (
            read_lock(encode_lock(lock).encode("utf-8", "backslashreplace")).factory == lock.factory
        )


@BOTH
@pytest.mark.parametrize(
    "leaf",
    [
        {"shape": [-1]},
        {"shape": [True]},
        {"shape": [10**30]},
        {"shape": [1] * 101},
        {"path": "a/" * 101},
        {"dtype": "zzz"},
        {"dtype": "key<fry"},
        {"path": None},
        {"path": "o/mu/a%2Fb"},
        {"disk": ["p"]},
        {"disk": ""},
        {"collection": ["params"]},
        {"collection": "unknown"},
        {"checksum": "-000000000000001"},
    ],
    ids=str,
)
def test_malformed_leaves(read, make, leaf):
    document = make()
    document["leaves"][0] |= leaf
    with pytest.raises(schemagen.DamageError):
        read(document)


@BOTH
@pytest.mark.parametrize("dtype", ["object", "key<mine>", "complex", "float4_e2m1fn"])
def test_unusual_dtypes(read, make, dtype):
    document = make()
    document["leaves"][0]["dtype"] = dtype
    assert read(document).inventory.leaves[0].dtype == dtype


@pytest.mark.parametrize(
    "extra",
    [{"kind": "bytes", "states": [1]}, {"kind": "bytes", "states": ["é"]}, {"kind": "pickle"}],
)
def test_malformed_extras(extra):
    document = manifest_document()
    document["extras"]["data"] |= extra
    with pytest.raises(schemagen.DamageError):
        read_manifest(document)


@BOTH
def test_a_later_format_is_refused_by_name(read, make):
    with pytest.raises(schemagen.VersionError, match=r"has format 9.*Upgrade schemagen"):
        read(make() | {"format": 9, "leaves": "something new"})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b"[" * 10**6, "nested too deeply"),
        (lambda: b" " * (MAX_BYTES + 1), "limit of 128 MiB"),
        (lambda: b"1" * 10**6, "unreadable"),
    ],
)
def test_limits(data, message):
    with pytest.raises(schemagen.DamageError, match=message):
        read_lock(data())


def test_nothing_that_a_lock_names_is_imported(project):
    project.write("trap.py", "open('sprung', 'w')")
    project.schema(options='factory="trap:make"')
    leaves = tuple(leaf._replace(type="trap.Type") for leaf in LEAVES)
    lock = Lock(
        Inventory(leaves, "job"),
        {"trap.Type": {"trap.Base"}},
        {2: ["__import__('trap')"]},
        "trap:make",
    )
    project.write("schemas/job.lock", encode_lock(lock))
    project.commit()
    assert "unrouted-leaf" in project.rules("lint") & project.rules("breaking", "--against", "HEAD")
    project.ok("show", "job", "--leaves")
    assert "trap" not in sys.modules and not (project.root / "sprung").exists()
