"""`breaking` fails exactly when a real restore does, and its migration mends both."""

import re

import pytest
from flax import nnx

import schemagen
from tests.support.project import FIELDS, REPOSITORY
from tests.support.states import bits, leaves

pytestmark = pytest.mark.slow

SOURCE = (
    (REPOSITORY / "examples/model.py").read_text()
    + """

import optax

class Scale(nnx.Param): pass

def scan(blocks):
    graphdef, _ = nnx.split(blocks[0])
    return nnx.merge(graphdef, jax.tree.map(lambda *x: jnp.stack(x), *map(nnx.state, blocks)))

def make(seed=0):
    model = Transformer(Config(width=8, vocabulary=16), nnx.Rngs(seed))
    model.gain = nnx.Param(jnp.full(2, seed + 1.0))
    tx = optax.adamw(1e-3)
    return {"model": model, "optimizer": nnx.Optimizer(model, tx, wrt=nnx.Param)}
"""
)
SCHEDULE = "optax.linear_schedule(1e-3, 0, 9)"
LAYERS = "nnx.List([Block(config, rngs) for _ in range(config.depth)])"

# What changes, and the edits that `breaking` should suggest: None if no edit can express it.
CHANGES = {
    "rename a layer": ("self.up =", "self.expand =", ["Rename"] * 2),
    "rename the stack": (
        "self.layers =",
        "self.blocks =",
        ['Rename("model/layers", "model/blocks")'],
    ),
    "rename a leaf": (
        "self.tokens_seen =",
        "self.tokens =",
        ['Rename("model/tokens_seen", "model/tokens")'],
    ),
    "move the tied weight": (
        "self.head =",
        "self.decoder =",
        ['Rename("model/embed/embedding", "model/decoder/table")'],
    ),
    "add clipping": (
        "tx = optax.adamw(1e-3)",
        "tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))",
        ['Rename("optimizer/opt_state/0", "optimizer/opt_state/1/0")'],
    ),
    "add a schedule": ("adamw(1e-3)", f"adamw({SCHEDULE})", ['Add("optimizer/opt_state/2")']),
    "switch to sgd": ("adamw(1e-3)", "sgd(1e-3)", ['Drop("optimizer/opt_state")']),
    "accumulate gradients": (
        "optax.adamw(1e-3)",
        "optax.MultiSteps(optax.adamw(1e-3), 2)",
        ["Rename", "Add", "Add", "Add"],
    ),
    "moments in bfloat16": (
        "adamw(1e-3)",
        "adamw(1e-3, mu_dtype=jnp.bfloat16)",
        ['Cast("optimizer/opt_state/0/mu", "bfloat16")'],
    ),
    "turn on attention dropout": ("dropout_rate=0.0", "dropout_rate=0.1", ["Add"] * 2),
    "change a dtype": (
        "4 * width, rngs=rngs)",
        "4 * width, param_dtype=jnp.bfloat16, rngs=rngs)",
        ["Cast"] * 2,
    ),
    "add a root": (
        '{"model": model,',
        '{"model": model, "ema": nnx.clone(model.embed),',
        ['Add("ema")'],
    ),
    "add a layer": ("depth: int = 2", "depth: int = 3", ['Add("model/layers/2")']),
    "remove a layer": ("depth: int = 2", "depth: int = 1", ['Drop("model/layers/1")']),
    "remove a bias": ("LayerNorm(width,", "LayerNorm(width, use_bias=False,", ["Drop"] * 2),
    "untie the head": (
        "Head(self.embed.embedding)",
        "Head(nnx.Param(self.embed.embedding[...]))",
        ['Add("model/head")'],
    ),
    "a Variable becomes a Cache": (
        "TokenCount(nnx.Variable[jax.Array])",
        "TokenCount(nnx.Cache)",
        ['Drop("model/tokens_seen")'],
    ),
    "scan the layers": (
        LAYERS,
        LAYERS.replace("nnx.List", "scan"),
        ['Stack("model/layers/*", "model/layers", axis=0)'],
    ),
    "widen": ("width=8", "width=12", ["Resize"] * 99),
    "narrow": ("width=8", "width=4", None),
    "another kind of key": ("nnx.Rngs(seed)", 'nnx.Rngs(jax.random.key(seed, impl="rbg"))', None),
    "a new learning rate": ("1e-3", "3e-4", []),
    "a bigger cache": ("cache_length: int = 16", "cache_length: int = 64", []),
    "a new cache": ("    tx =", "    model.scratch = nnx.Cache(jnp.ones(3))\n    tx =", []),
    "a new dropout rate": ("dropout: float = 0.1", "dropout: float = 0.3", []),
    "a Param becomes a custom Param": ("gain = nnx.Param", "gain = Scale", []),
    "a custom Variable becomes a BatchStat": ("TokenCount(jnp", "nnx.BatchStat(jnp", []),
    # Its value is safe, but its moments would be dropped.
    "a trained Param becomes a custom Variable": (
        "gain = nnx.Param",
        "gain = TokenCount",
        ["Drop"] * 2,
    ),
}
UNTRAINED = SOURCE.replace("    return {", "    state = {").replace(
    "wrt=nnx.Param)}",
    "wrt=nnx.Param)}\n    model.late = nnx.Param(jnp.full(2, seed))\n    return state",
)


def release(
    project, source=SOURCE, options="", fields=FIELDS + 'ema: Params = Params(under="ema")'
):
    project.write("net.py", source)
    project.schema(fields, f'factory="net:make", {options}')
    project.ok("build")
    project.ok("lock")
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return project.load(), namespace["make"]


def check(project):
    return project.run("breaking", "--against", "HEAD")


def pasted(result):
    """The lines that the finding says to put in Options."""
    return " ".join(line for line in result.out.splitlines() if line.startswith("    "))


@pytest.mark.parametrize("name", CHANGES)
def test_breaking_agrees_with_restore(project, name):
    old, new, expected = CHANGES[name]
    module, make = release(project)
    state = make(1)
    for index, array in enumerate(nnx.to_flat_state(nnx.state(state["optimizer"])).leaves):
        array[...] += index + 1
    module.save("run", state, step=1)
    project.commit()

    assert old in SOURCE
    module, make = release(project, SOURCE.replace(old, new))
    result = check(project)
    assert result.code == (expected != [])
    if expected != []:
        with pytest.raises(schemagen.MismatchError):
            module.restore("run", make)
        edits = re.findall(r"\w+\(.*?\)", pasted(result))
        assert len(edits) == len(expected or ()) or (name == "widen" and edits)
        assert all(map(str.startswith, edits, expected or ())), edits
        if expected is None:
            return
        module, make = release(project, SOURCE.replace(old, new), pasted(result))
        assert check(project).code == 0

    restored = module.restore("run", make)
    report, before, after = restored.report, bits(leaves(state)), bits(leaves(restored.state))
    lost = {path for path in before if before[path] not in after.values() and "cache" not in path}
    if name not in ("scan the layers", "widen"):
        assert lost <= {*report.ignored, *report.cast}
    assert bool(report.ignored) == any(edit.startswith("Drop") for edit in expected)
    kept = before.keys() & after.keys() - {*report.cast, *report.initialized, *report.migrated}
    assert all(before[path] == after[path] for path in kept if "cache" not in path)


def test_an_untrained_param_may_become_a_saved_custom_variable(project):
    module, make = release(project, UNTRAINED)
    module.save("run", make(7))
    project.commit()
    module, make = release(project, UNTRAINED.replace("late = nnx.Param", "late = TokenCount"))
    assert project.rules("breaking", "--against", "HEAD") == {"disk-path-moved"}
    assert check(project).code == 0
    assert module.restore("run", make).state["model"].late[...].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("add a layer", "leaf-added"),
        ("remove a layer", "leaf-removed"),
        ("a Variable becomes a Cache", "leaf-no-longer-saved"),
        ("widen", "leaf-reshaped"),
        ("another kind of key", "leaf-retyped"),
    ],
)
def test_each_kind_of_change_has_its_rule(project, name, rule):
    release(project)
    project.commit()
    assert project.findings("breaking", "--against", "HEAD") == []
    release(project, SOURCE.replace(*CHANGES[name][:2]))
    assert project.rules("breaking", "--against", "HEAD") == {rule}


RELEASED = 'version=2, migrations={2: [Drop("model/old")]}'


@pytest.mark.parametrize(
    ("options", "rules"),
    [
        (RELEASED, set()),
        (RELEASED + ', layout="maxtext"', {"disk-path-moved"}),
        ('version=3, migrations={2: [Drop("model/old")], 3: []}', set()),
        ('version=3, migrations={2: [Drop("model/old")]}', {"migration-gap"}),
        (
            'version=3, migrations={2: [Drop("model/old")], 3: [Drop("model/typo")]}',
            {"invalid-edit"},
        ),
        ('version=2, migrations={2: [Drop("model/other")]}', {"migration-history-edited"}),
        ("", {"migration-history-edited"}),
    ],
)
def test_history(project, options, rules):
    release(project, options=RELEASED)
    project.commit()
    release(project, options=options)
    assert project.rules("breaking", "--against", "HEAD") == rules


def test_freezing_warns(project):
    release(project)
    project.commit()
    release(project, fields=FIELDS + 'base: Frozen = Frozen("nnx.Param", under="model/embed")')
    assert project.rules("breaking", "--against", "HEAD") == {"leaf-frozen"}
    assert "keeps the checkpoint that holds them" in check(project).out


def test_new_removed_and_moved_schemas(project):
    project.commit()
    release(project)
    assert check(project).code == 0
    project.commit()
    (project.root / "schemas").rename(project.root / "moved")
    assert project.rules("breaking", "--against", "HEAD") == {"schema-removed"}
    project.ok("breaking", "--against", "HEAD", "--retire", "job")
    project.write("pyproject.toml", '[tool.schemagen]\nschemas = "moved"')
    project.ok("breaking", "--against", "HEAD")


def test_a_project_in_a_subfolder_of_its_repository(project):
    inner = type(project)(project.root / "sub folder")
    release(inner)
    project.commit()
    release(inner, SOURCE.replace("width=8", "width=4"))
    result = inner.run("breaking", "--against", "HEAD", "--format", "github", folder="schemas")
    assert "\n::error file=sub folder/schemas/job.lock,line=" in result.out


def test_what_cannot_be_checked_never_passes(project):
    project.schema()
    project.commit()
    assert project.rules("breaking", "--against", "HEAD") == {"unchecked"}
    release(project)
    assert project.rules("breaking", "--against", "HEAD") == {"unchecked"}
    project.commit()
    project.schema(FIELDS.replace('"nnx.Cache"', '"nnx.Cache", "nnx.RngKey"'), 'factory="net:make"')
    assert project.rules("breaking", "--against", "HEAD") == {"stale-lock", "leaf-no-longer-saved"}


@pytest.mark.parametrize("ref", ["nowhere", "--output=stolen", "-x", "", "HEAD:schemas"])
def test_a_ref_that_cannot_be_read_exits_3(project, ref):
    project.schema()
    project.commit()
    result = project.run("breaking", "--against", ref)
    assert (result.code, result.out, repr(ref) in result.err) == (3, "", True)
