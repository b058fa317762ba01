"""Each lint rule fires where it should, and not on the nearest sound project."""

import json

import pytest

from schemagen.schema.checks.findings import RULES
from tests.support.project import FIELDS
from tests.support.states import files, make_state

MODEL = """
import jax.numpy as jnp
from flax import nnx
from tests.support.states import Bag, make_state

class Table(nnx.Variable): pass

def make():
    state = make_state()
    model = state["model"]
    {change}
    return state
"""


def set_up(project, fields=FIELDS, options="", change="pass"):
    project.write("model.py", MODEL.format(change=change))
    project.schema(fields, f'factory="model:make", {options}')
    project.run("lock")
    project.run("build")


def plus(line):
    return {"fields": FIELDS + line}


def swap(old, new):
    return {"fields": FIELDS.replace(old, new)}


# The rule, a project that breaks it, and one much like it that does not.
CASES = [
    ("invalid-schema", plus("x: Aux = 1"), {}),
    (
        "unknown-type",
        plus('x: Aux = Aux("model.Tabel")'),
        plus('x: Aux = Aux("model.Table", under="model")')
        | {"change": "model.t = Table(jnp.ones(1))"},
    ),
    ("unknown-rule", {"options": 'ignore=["bare-aray"]'}, {"options": 'ignore=["bare-array"]'}),
    (
        "duplicate-selector",
        plus('x: Aux = Aux(under="model")'),
        plus('x: Aux = Aux(under="model/norm/mean")'),
    ),
    (
        "crossing-selectors",
        plus('x: Aux = Aux(under="model/stem")'),
        plus('x: Aux = Aux(under="model/drop")'),
    ),
    (
        "unused-selector",
        plus('x: Aux = Aux(under="modle")'),
        plus('x: Aux = Aux(under="ema")') | {"change": 'state["ema"] = Table(jnp.ones(1))'},
    ),
    (
        "ephemeral-catch-all",
        plus("x: Ephemeral = Ephemeral()"),
        plus('x: Ephemeral = Ephemeral(under="metrics")')
        | {"change": 'state["metrics"] = nnx.metrics.Average()'},
    ),
    ("optimizer-without-step", swap("step: Step = Step", "step: Aux = Aux"), {}),
    (
        "layout-cannot-hold",
        plus('x: OptState = OptState(under="optimizer/opt_state/1")')
        | {"options": 'layout="linen"'},
        plus('x: OptState = OptState(under="optimizer/opt_state/1")'),
    ),
    (
        "migration-gap",
        {"options": "version=3, migrations={3: []}"},
        {"options": "version=3, migrations={2: [], 3: []}"},
    ),
    (
        "migration-gap",
        {"options": "migrations={2: []}"},
        {"options": "version=2, migrations={2: []}"},
    ),
    ("rng-not-saved", swap('"nnx.Cache"', '"nnx.Cache", "nnx.RngCount"'), {}),
    ("batch-stats-not-saved", swap('"nnx.Cache"', '"nnx.Cache", "nnx.BatchStat"'), {}),
    (
        "trained-but-not-saved",
        plus('x: Frozen = Frozen("nnx.Param", under="model/stem")'),
        plus('x: Frozen = Frozen("nnx.Param", under="model/late")')
        | {"change": "model.late = nnx.Param(jnp.ones(1))"},
    ),
    (
        "bare-array",
        {"change": "model.table = jnp.zeros(2)"},
        {"change": "model.table = nnx.data(jnp.zeros(2))"},
    ),
    (
        "unsaved-leaf",
        {"change": 'state["seen"] = set()'},
        {"change": 'state["seen"] = "a string"'},
    ),
    (
        "colliding-disk-paths",
        {"change": 'model.d = nnx.Dict({"a.b": Table(1), "a": Bag(b=Table(2))})'},
        {"change": 'model.d = nnx.Dict({"a.b": Table(1), "a": Bag(c=Table(2))})'},
    ),
    (
        "step-not-integer-scalar",
        {"change": 'state["optimizer"].step = nnx.OptState(jnp.zeros(()))'},
        {"change": 'state["optimizer"].step = nnx.OptState(jnp.zeros((), jnp.int32))'},
    ),
]


@pytest.mark.parametrize(("rule", "broken", "sound"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_fires_and_stays_quiet(project, rule, broken, sound):
    set_up(project, **broken)
    assert rule in project.rules("lint")
    assert project.run("lint").code == (RULES[rule].severity == "error")
    if rule != "invalid-schema" and "ignore" not in broken.get("options", ""):
        set_up(project, **broken | {"options": f"ignore=[{rule!r}], {broken.get('options', '')}"})
        assert rule not in project.rules("lint")
    set_up(project, **sound)
    assert project.findings("lint") == []


@pytest.mark.parametrize(
    ("rule", "fields"),
    [
        ("unrouted-leaf", FIELDS.replace('nnx_aux: Aux = Aux(under="model")', "")),
        ("ambiguous-leaf", FIELDS + 'x: Aux = Aux(under="model/stem")'),
    ],
)
def test_a_leaf_without_one_home_is_found_by_lint_and_by_lock(project, rule, fields):
    set_up(project)
    assert project.findings("lint") == []
    project.schema(fields, 'factory="model:make"')
    finding = next(f for f in project.findings("lint") if f["rule"] == rule)
    line = (project.root / finding["path"]).read_text().splitlines()[finding["line"] - 1]
    assert json.loads(line.rstrip(","))["path"] in finding["message"]
    before = files(project.root)
    assert project.rules("lock") == {rule}
    assert files(project.root) == before


@pytest.mark.parametrize(
    "edit",
    [
        {"options": 'layout="linen"'},
        {"options": "version=2, migrations={2: []}"},
        swap("nnx_aux", "rest"),
    ],
)
def test_a_lock_goes_stale_when_the_schema_changes(project, edit):
    set_up(project)
    project.schema(edit.get("fields", FIELDS), f'factory="model:make", {edit.get("options", "")}')
    assert project.rules("lint") == {"stale-lock", "stale-generated"}
    project.ok("lock")
    project.ok("build")
    assert project.findings("lint") == []


def test_a_missing_lock_is_stale(project):
    set_up(project)
    (project.root / "schemas/job.lock").unlink()
    assert project.rules("lint") == project.rules("lock", "--check") == {"stale-lock"}


def test_lock_check_sees_a_change_of_the_model_and_writes_nothing(project):
    set_up(project)
    project.ok("lock", "--check")
    project.write("model.py", MODEL.format(change="model.t = Table(jnp.ones(3)); print('noise')"))
    before, (finding,) = files(project.root), project.findings("lock", "--check")
    added = [
        line for line in finding["details"].splitlines() if '"path"' in line and line[0] in "+-"
    ]
    assert [line.split(", ")[:2] for line in added] == [['+    {"path": "model/t"', '"shape": [3]']]
    assert files(project.root) == before


def test_generated_code_edited_by_hand(project):
    set_up(project)
    file = project.root / "generated/job.py"
    file.write_text(file.read_text().replace("def open_manager(", "def store("))
    assert project.rules("lint") == {"stale-generated"}


def test_a_lock_with_merge_markers(project):
    set_up(project)
    project.commit()
    file = project.root / "schemas/job.lock"
    file.write_text(file.read_text().replace('  "version"', '<<<<<<< HEAD\n  "version"'))
    for command in (["lint"], ["breaking", "--against", "HEAD"]):
        assert project.rules(*command) == {"unreadable-lock"}
        assert "merge conflict marker on line 4" in project.run(*command).out
    project.ok("lock")
    project.ok("lint")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("raise KeyError('no config')", "raised KeyError: 'no config'"),
        ("exit(0)", "sys.exit(0)"),
        ("return 3", "not a int"),
    ],
)
def test_a_factory_that_fails(project, change, message):
    set_up(project)
    project.write("model.py", MODEL.format(change=change))
    before, result = files(project.root), project.run("lock")
    assert (result.code, files(project.root), len(result.err.splitlines())) == (3, before, 1)
    assert "model:make" in result.err and message in result.err


def test_a_sharded_factory_locks_without_a_mesh(project):
    set_up(project, change='model.w = nnx.Param(jnp.ones((4, 2)), out_sharding=("x", None))')
    assert '"model/w", "shape": [4, 2]' in (project.root / "schemas/job.lock").read_text()


@pytest.mark.parametrize(
    "vary",
    [lambda b: b.replace(b"\n", b"\r\n"), lambda b: b"\xef\xbb\xbf" + b, lambda b: b.rstrip()],
    ids=["crlf", "bom", "no final newline"],
)
def test_files_as_editors_save_them(project, vary):
    project.write("pyproject.toml", '[tool.schemagen]\nschemas = "schemas"\n')
    set_up(project, '"""Two\nlines."""\n' + FIELDS, change="model.table = jnp.zeros(2)")
    project.commit()
    commands = [
        ["lint"],
        ["build", "--check"],
        ["lock", "--check"],
        ["breaking", "--against", "HEAD"],
        ["show", "job"],
    ]
    clean = [project.run(*command) for command in commands]
    for name in ("pyproject.toml", "schemas/job.py", "schemas/job.lock", "generated/job.py"):
        project.write(name, vary((project.root / name).read_bytes()))
    assert [project.run(*command, folder="generated") for command in commands] == clean
    project.commit()
    assert project.run(*commands[3]) == clean[3]


def test_a_users_text_stays_text_in_every_format(project):
    text = 'a"\\ 100%0A\n::error::b\r\x1b[2J'
    project.write("schemas/a,b:c.py", "import schemagen")
    project.schema(options=f"ignore=[{text!r}]")
    project.write("schemas/raises.py", f"import schemagen\nraise schemagen.SchemaError({text!r})")
    findings = project.findings("lint")
    assert text in [finding["message"] for finding in findings]
    annotations = project.run("lint", "--format", "github").out.splitlines()
    assert len(annotations) == len(project.run("lint").out.splitlines()) == len(findings)
    assert annotations[0].startswith(
        "::error file=schemas/a%2Cb%3Ac.py,line=1,title=invalid-schema::"
    )
    assert annotations[1].endswith('::a"\\ 100%250A%0A::error::b%0D\x1b[2J')


def test_list_rules(project):
    lines = project.ok("lint", "--list-rules").out.splitlines()
    assert [line.split()[:2] for line in lines] == [
        [name, rule.severity] for name, rule in RULES.items()
    ]


def test_show_a_schema_and_its_checkpoint(project):
    set_up(project)
    project.load().save("run", make_state())
    schema, checkpoint = (project.ok("show", name, "--leaves").out for name in ("job", "run"))
    for text in (schema, checkpoint):
        assert ["params", "(Params)", "8", "leaves", "800", "B"] in [
            x.split()[1:] for x in text.splitlines()
        ]
        assert "model/stem/kernel  float32[4, 8]" in text
    assert "model/cache" in schema and "model/cache" not in checkpoint
    assert "did you mean 'job'" in project.run("show", "jobb").err


def test_github_is_told_how_many_annotations_it_hides(project):
    set_up(project, change='state.update({f"seen{n}": set() for n in range(14)})')
    assert "10 errors. 4 more" in project.run("lint", "--format", "github").out


def test_settings_nested_too_deeply(project):
    project.write("pyproject.toml", "x = " + "[" * 100_000 + "]" * 100_000)
    result = project.run("lint")
    assert result.code == 3 and "pyproject.toml is " in result.err and len(result.err) < 400
