"""Several sizes under one schema: their lock, their findings, and the migration for them all."""

import json
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import schemagen
from tests.support.states import assert_same_arrays, tree_leaves

FIELDS = """\
params: Params = Params(under="model")
opt_state: OptState = OptState(under="opt")
step: Step = Step(under="step")
"""
SOURCE = """
import numpy as np

def make(depth, width, seed=0):
    random = np.random.default_rng(seed)

    def array(*shape):
        return random.standard_normal(shape, np.float32)

    def layer():
        weights = {"kernel": array(width, width), "bias": array(width)}
        return weights

    def model():
        return {"hidden": [layer() for _ in range(depth)], "head": array(width, 2)}

    return {"model": model(), "opt": {"mu": model()}, "step": np.int32(seed)}

def small(): return make(1, 4)
def medium(): return make(2, 6)
def large(): return make(3, 8)
def tiny(): return small()
"""
NO_DEEP_BIASES = SOURCE.replace(
    "        return weights", '        if depth >= 2: del weights["bias"]\n        return weights'
)
BOTH = {"small": "net:small", "large": "net:large"}


def release(project, source=SOURCE, factory=BOTH, options="", fields=FIELDS):
    project.write("net.py", source)
    project.schema(fields, f"factory={factory!r}, {options}")
    project.ok("build")
    project.ok("lock")
    namespace = {}
    exec(source, namespace)
    return project.load(), namespace["make"]


def breaking(project, *arguments):
    return project.findings("breaking", "--against", "HEAD", *arguments)


def printed_migration(findings):
    (details,) = [finding["details"] for finding in findings if finding["details"]]
    return " ".join(line for line in details.splitlines() if line.startswith("    "))


def test_the_lock_holds_each_variant_whatever_their_order(project):
    release(project, factory="net:large")
    alone = json.loads((project.root / "schemas/job.lock").read_text())
    release(project)
    lock = json.loads((project.root / "schemas/job.lock").read_text())
    assert (alone["format"], lock["format"]) == (3, 3)
    assert lock["variants"]["large"]["leaves"] == alone["leaves"]
    assert project.findings("lint") == []

    project.schema(FIELDS, f"factory={dict(reversed(BOTH.items()))}")
    project.ok("lock", "--check")
    project.write("net.py", NO_DEEP_BIASES)
    assert project.rules("lock", "--check") == {"stale-lock"}

    shown = json.loads(project.ok("show", "job", "--format", "json").out)["variants"]
    assert {name: shown[name]["collections"][0]["count"] for name in shown} == {
        "small": 3,
        "large": 7,
    }
    assert "Variant large, from net:large" in project.ok("show", "job").out


@pytest.mark.parametrize(
    "factory", [{"small": "net:small"}, BOTH | {"medium": "net:medium"}, "net:small", None]
)
def test_other_variants_make_the_lock_stale_once(project, factory):
    release(project)
    project.commit()
    project.schema(FIELDS, f"factory={factory!r}")
    assert [finding["rule"] for finding in project.findings("lint")] == ["stale-lock"]
    assert "stale-lock" in {finding["rule"] for finding in breaking(project)}


@pytest.mark.parametrize("factory", [{}, {"": "a:b"}, {"a b": "a:b"}, {1: "a:b"}, {"a": "b"}, 3])
def test_bad_variants_are_refused(factory):
    with pytest.raises(schemagen.SchemaError, match=r"variant|module:function"):
        schemagen.Options(factory=factory)


@pytest.mark.parametrize("variants", [{}, [], {"small": 1}, {"small": {}}, {"a\nb": {}}])
def test_a_lock_with_bad_variants_is_unreadable(project, variants):
    release(project)
    lock = json.loads((project.root / "schemas/job.lock").read_text())
    project.write("schemas/job.lock", json.dumps(lock | {"variants": variants}))
    assert [finding["rule"] for finding in project.findings("lint")] == ["unreadable-lock"]


def test_lint_names_the_variant_and_reports_what_is_shared_once(project):
    deep = 'deep: Params = Params(under="model/hidden/2")\nnone: Aux = Aux(under="nowhere")'
    mapping = """mappings={"hf": [
        Tensor("head", "model/head"), Tensor("k", "model/hidden/0/kernel"),
        Tensor("b.{n}", "model/hidden/{n}/bias"), Tensor("k1", "model/hidden/1/kernel")]}"""
    release(project, fields=FIELDS + deep, options=mapping)
    unused, unmapped = project.findings("lint")
    assert unused["rule"] == "unused-selector"
    assert "nowhere" in unused["message"]
    assert "variant" not in unused["message"]
    assert unmapped["message"].endswith("(variant large)")
    lines = (project.root / "schemas/job.lock").read_text().splitlines()
    assert '"model/hidden/2/kernel"' in lines[unmapped["line"] - 1]


def test_biases_removed_from_deep_models_fail_and_one_migration_mends_every_depth(project):
    module, make = release(project)
    saved = {depth: make(depth, 8, seed=depth) for depth in (1, 2, 3)}
    for depth, state in saved.items():
        module.save(f"run{depth}", state)
    project.commit()

    # The small variant keeps the bias of its first layer, so no Drop of that serves both.
    release(project, NO_DEEP_BIASES)
    findings = breaking(project)
    assert {finding["rule"] for finding in findings} == {"leaf-removed"}
    assert all(finding["message"].endswith("(variant large)") for finding in findings)
    assert "No one migration serves all variants" in findings[-1]["details"]
    assert "Drop(" not in findings[-1]["details"]
    assert breaking(project, "--retire", "job/large") == []

    later_layers = SOURCE.replace(
        "[layer() for _ in range(depth)]",
        '[layer()] + [{"kernel": layer()["kernel"]} for _ in range(1, depth)]',
    )
    release(project, later_layers)
    migration = printed_migration(breaking(project))
    assert 'Drop("model/hidden/2/bias")' in migration
    module, make = release(project, later_layers, options=migration)
    assert breaking(project) == []
    for depth, state in saved.items():
        restored = module.restore(f"run{depth}", make(depth, 8, seed=99))
        dropped = [f"{root}/hidden/{n}/bias" for root in ("model", "opt/mu") for n in (1, 2)]
        assert_same_arrays(tree_leaves(restored.state), tree_leaves(state), dropped)
        assert len(restored.report.ignored) == 2 * (depth - 1)


def test_one_printed_migration_renames_adds_and_drops_in_every_variant(project):
    module, make = release(project)
    saved = {size: make(*size, seed=1) for size in [(1, 4), (3, 8)]}
    for (depth, _), state in saved.items():
        module.save(f"run{depth}", state)
    project.commit()
    source = SOURCE.replace('"kernel"', '"w"').replace('"head": array(width, 2)', '"g": array(3)')
    release(project, source)
    findings = breaking(project)
    (head,) = [each for each in findings if each["message"].startswith("model/head:")]
    assert head["message"].endswith("(variant large; likewise in small)")
    assert sum(each["message"] == "model/g: float32[3]" for each in findings) == 1

    module, make = release(project, source, options=printed_migration(findings))
    assert [finding["rule"] for finding in breaking(project)] == ["disk-path-moved"]
    for size, state in saved.items():
        restored = tree_leaves(module.restore(f"run{size[0]}", make(*size, seed=99)).state)
        expected = {path.replace("kernel", "w"): x for path, x in tree_leaves(state).items()}
        assert_same_arrays(restored, expected, ["model/head", "opt/mu/head", "model/g", "opt/mu/g"])
        assert np.array_equal(restored["model/g"], make(*size, seed=99)["model"]["g"])


def test_an_edit_that_matches_in_no_variant_is_refused(project):
    release(project)
    project.commit()
    edits = 'Resize("model/hidden/2"), Drop("model/hidden/3")'
    release(project, options=f"version=2, migrations={{2: [{edits}]}}")
    (finding,) = breaking(project)
    assert finding["rule"] == "invalid-edit"
    assert finding["message"].startswith('Drop("model/hidden/3") matches nothing')


@pytest.mark.parametrize(
    ("before", "after", "removed"),
    [
        ("net:small", BOTH, None),
        ("net:tiny", BOTH, None),
        ("net:medium", BOTH, "job/net:medium"),
        (BOTH, {"base": "net:tiny", "big": "net:large"}, None),
        (BOTH, BOTH | {"medium": "net:medium"}, None),
        (BOTH, {"small": "net:small", "medium": "net:medium"}, "job/large"),
        (BOTH, "net:large", "job/small"),
    ],
)
def test_variants_come_and_go(project, before, after, removed):
    release(project, factory=before)
    project.commit()
    release(project, factory=after)
    findings = breaking(project)
    assert [finding["rule"] for finding in findings] == ["variant-removed"] * bool(removed)
    if removed:
        assert f"`--retire {removed}`" in findings[0]["message"]
        assert breaking(project, "--retire", removed) == []


def test_a_variant_that_is_renamed_and_changed_is_still_compared(project):
    release(project, factory="net:large")
    project.commit()
    release(project, NO_DEEP_BIASES)
    assert {finding["rule"] for finding in breaking(project)} == {"leaf-removed"}


def test_the_printed_resize_warns_once_where_it_truncates(project):
    module, make = release(project, factory="net:small")
    wide = make(1, 32, seed=1)
    module.save("wide", wide)
    module.save("narrow", make(1, 4, seed=1))
    project.commit()
    source = SOURCE.replace("make(1, 4)", "make(1, 8)")
    release(project, source, "net:small")
    module, make = release(project, source, "net:small", printed_migration(breaking(project)))

    with pytest.warns(UserWarning, match="discarded trained values of 6 leaves") as caught:
        state = module.restore("wide", make(1, 8, seed=99)).state
    assert len(caught) == 1
    assert "model/head: stored (32, 2), wanted (8, 2)" in str(caught[0].message)
    assert np.array_equal(state["model"]["head"], wide["model"]["head"][:8])
    with warnings.catch_warnings(action="error"):
        module.restore("narrow", make(1, 8, seed=99))


def test_verify_export_and_map_take_the_variant_that_fits(project):
    mapping = """mappings={"hf": [Tensor("head", "model/head"),
        Tensor("k.{n}", "model/hidden/{n}/kernel"), Tensor("b.{n}", "model/hidden/{n}/bias")]}"""
    module, make = release(project, options=mapping)
    state = make(3, 8, seed=1)
    module.save("run", state)
    release(project, options=mapping + ', version=2, migrations={2: [Resize("model")]}')

    assert "(variant large): load 15 leaves" in project.ok("verify", "run", "--schema", "job").out
    forced = ("verify", "run", "--schema", "job", "--variant")
    assert project.rules(*forced, "small") == {"does-not-restore"}
    assert "choose from small, large" in project.run(*forced, "huge").err

    project.ok("export", "run", "out", "--schema", "job")
    tensors = load_file("out/model.safetensors")
    assert np.array_equal(tensors["k.2"], state["model"]["hidden"][2]["kernel"])
    save_file(tensors, "weights.safetensors")
    assert "variant large" in project.ok("map", "weights.safetensors", "--schema", "job").err
