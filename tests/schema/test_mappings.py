"""Mappings in CI, and the draft of one."""

import re

import pytest

import schemagen
from schemagen import Lora, Skip, Tensor
from tests.support.published import ENTRIES, FIELDS, publish, tensors

MANY_AXES = " ".join(f"a{n}" for n in range(50_000))
NET = "from tests.support.published import state\n\ndef make():\n    return state(2)\n"


def locked(project, entries):
    project.write("net.py", NET)
    project.schema(FIELDS, f'factory="net:make", mappings={{"hf": [{entries}]}}')
    project.ok("build")
    project.ok("lock")


@pytest.mark.parametrize(
    ("old", "new", "rule", "says"),
    [
        ('Tensor("embed.weight", "model/embed"),', "", "unmapped-leaf", 'add `Add("model/embed")`'),
        (
            "o i h w -> h w i o",
            "o i -> i o",
            "mapping-does-not-fit",
            "gives 2 axes, and the leaf has 4",
        ),
        (", two=2", "", "mapping-does-not-fit", "cannot tell half from two"),
        ("two=2", "two=3", "mapping-does-not-fit", "is 4 in the leaf, not a multiple of 3"),
        (
            '"k", "v"]',
            '"k", "v", "w"]',
            "mapping-does-not-fit",
            "also needs a leaf model/blocks/0/w",
        ),
        (', p=["q", "k", "v"]', "", "mapping-does-not-fit", "list the parts in their order"),
        ("Skip(", 'Skip("{x}.weight"), Skip(', "mapping-does-not-fit", "both claim embed.weight"),
        (
            "Skip(",
            'Tensor("embed.weight", "model/embed"), Skip(',
            "mapping-does-not-fit",
            "both claim",
        ),
        (
            "Skip(",
            'Tensor("{c}.weight", "model/{c}", c=["embed"]), Skip(',
            "mapping-does-not-fit",
            "both claim embed.weight",
        ),
        (
            "Skip(",
            'Add("model/conv"), Skip(',
            "mapping-does-not-fit",
            "only leaves that a Tensor maps",
        ),
        (
            "Skip(",
            'Lora("model/embed", a="model/conv", b="model/b"), Skip(',
            "mapping-does-not-fit",
            "no leaf is model/b",
        ),
        (
            "Skip(",
            'Tensor("x", "model/blocks/{n}/q", "n ... -> ...", n=10**12), Skip(',
            "mapping-does-not-fit",
            "more than 100,000 parts",
        ),
        ("Skip(", 'Tensor("x", "model/typo"), Skip(', "unused-entry", "matches no leaf"),
    ],
)
def test_lint_holds_a_mapping_against_the_lock(project, old, new, rule, says):
    locked(project, ENTRIES.replace(old, new))
    findings = project.findings("lint")
    assert {x["rule"] for x in findings} == {rule}
    assert any(says in x["message"] for x in findings), findings


def test_a_sound_mapping_passes_and_one_without_a_lock_says_so(project):
    project.schema(FIELDS, f'mappings={{"hf": [{ENTRIES}]}}')
    project.ok("build")
    assert project.rules("lint") == {"unchecked-mapping"}
    locked(project, ENTRIES)
    assert project.rules("lint") == set()


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Tensor("h.{l}", "m"), '"... -> l ..."'),
        (lambda: Tensor("h", "m/{p}", "a -> a"), '"p ... -> ..."'),
        (lambda: Tensor("h", "m", "a b -> a c"), "b only on its left"),
        (lambda: Tensor("h", "m", "a a -> a"), "twice"),
        (lambda: Tensor("h", "m", "(a b -> a b"), "parentheses"),
        (lambda: Tensor("h", "m", "(2 a) -> a 2"), "name it"),
        (lambda: Tensor("h", "m", "a b"), "reads like"),
        (lambda: Tensor("h", "m", "heads -> heads", head=2), "did you mean 'heads'"),
        (lambda: Tensor("h.{p}", "m/{p}", p="qk"), "a list or dict"),
        (lambda: Tensor("h.{p}", "m/{p}", p={"q": "x", "k": "x"}), "twice"),
        (lambda: Tensor("h", "m", f"{MANY_AXES} -> {MANY_AXES}"), "limit of 64 axes"),
        (lambda: Tensor("h", "m", f"({MANY_AXES}) -> ({MANY_AXES})"), "limit of 64 axes"),
        (lambda: Tensor("h", "m", "a -> a" + " 1" * 50_000), "limit of 64 axes"),
        (lambda: Tensor("h", "m", "a -> b" + " " * 10**6), "a only on its left"),
        (lambda: Tensor("h.{p}", "m/{p}", p=range(10**30)), "limit of 100,000 values"),
        (lambda: Skip("h.{"), "brace"),
        (lambda: Lora("m/{l}", a="a", b="b"), "same variables"),
        (lambda: schemagen.Options(mappings={"hf": [schemagen.Drop("m")]}), "list of Tensor"),
    ],
)
def test_an_invalid_entry(make, says):
    with pytest.raises(schemagen.SchemaError, match=re.escape(says)):
        make()


def test_names_stay_text_in_generated_code(project):
    entry = Tensor('a"\\\n.*(.{p}', "m/{p}", p=[f"value_{n}'\"" for n in range(9)])
    project.schema(FIELDS, f'mappings={{"h\\"f": [{entry!r}]}}')
    project.ok("build")
    assert project.load()._SCHEMA.rules.spec.mappings == {'h"f': (entry,)}


def test_a_draft_marks_its_guesses(project):
    locked(project, "")
    publish(project.root / "in", tensors(1))
    text = project.ok("map", "in", "--schema", "job").out
    lines = {re.search('"(.*?)"', line)[1]: line.strip() for line in text.splitlines()[1:-1]}
    assert lines["embed.weight"] == 'Tensor("embed.weight", "model/embed"),'
    assert lines["conv.weight"] == 'Tensor("conv.weight", "model/conv", "o i h w -> h w i o"),'
    assert '"model/query", "(o o1) i -> i l o o1"),  # GUESS' in lines["h.{l}.q_proj.weight"]
    assert lines["h.{l}.mask"].startswith("# Skip") and lines["model/blocks/{l}/v"].startswith(
        "# Add"
    )
    assert all(isinstance(entry, Tensor) for entry in eval(text, {"Tensor": Tensor}))
