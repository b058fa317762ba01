"""Every feature, for every kind of state, with real training."""

import re

import jax
import numpy as np
import pytest
from flax import nnx

import schemagen
from examples import ppo as ppo_example
from generated import ppo
from schemagen import Add, Drop, Rename
from schemagen.testing import assert_resumes
from tests.support import plain_orbax
from tests.support.history import save_borrowing
from tests.support.kinds import KINDS, arrays
from tests.support.project import generate
from tests.support.states import assert_same_arrays, bits, tree_leaves


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def job(kind):
    return generate(kind.fields)


def assert_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert_same_arrays(arrays(actual), arrays(expected), ["scratch"])


def test_a_function_a_live_state_and_an_abstract_one_restore(kind, job, tmp_path):
    job.save(tmp_path, state := kind.trained())
    live = kind.other()
    for target in (kind.other, live):
        restored = job.restore(tmp_path, target)
        assert (restored.step, restored.report) == (3, schemagen.Report())
        assert_equal(restored.state, state)
        assert not restored.state.scratch.any()
        assert_equal(kind.train_step(restored.state, 3), kind.trained(4))
    assert_equal(live, kind.other())
    (item,) = (path for path in (tmp_path / "3").glob("[!_]*") if path.is_dir())
    on_disk = tree_leaves(plain_orbax.read_tree(item))
    assert on_disk
    for path in on_disk:
        assert "scratch" not in path and "teacher" not in path


@pytest.mark.parametrize("emergency", [False, True])
def test_the_manager_resumes(kind, job, tmp_path, emergency):
    options = {"local_directory": tmp_path / "local"} if emergency else {}
    for stop, make in ((2, kind.make), (4, kind.other)):
        with job.open_manager(tmp_path / "run", make, keep=1, **options) as manager:
            restored = manager.restore_or_init()
            state = restored.state
            for step in range(restored.step, stop):
                state = kind.train_step(state, step)
                assert manager.save(state)
    assert restored.step == 2
    assert_equal(state, kind.trained(4))


def test_only_loads_those_collections(kind, job, tmp_path):
    job.save(tmp_path, state := kind.trained())
    restored = job.restore(tmp_path, kind.other, only=["params"])
    params = arrays(job.partition(state).params)
    assert 0 < len(params) < len(arrays(state))
    initial = arrays(kind.other())
    # An average that starts as a copy of the weights follows those that were loaded.
    copies = {path.replace("weights/", "ema/"): value for path, value in params.items()}
    followed = {path: copies[path] for path in copies.keys() & initial.keys()}
    assert_same_arrays(arrays(restored.state), initial | followed | params)


def test_moments_follow_an_edit(kind, job, tmp_path):
    job.save(tmp_path, state := kind.trained())
    edits = [Rename(layer.format("head"), layer.format("top")) for layer in kind.layers]
    restored = job.restore(tmp_path, lambda: kind.make(9, "top"), edits=edits)
    expected = {path.replace("head", "top"): x for path, x in arrays(state).items()}
    assert_same_arrays(arrays(restored.state), expected, ["scratch"])
    assert any("/mu/" in path for path in restored.report.migrated)

    head = kind.layers[0].format("head")
    reset = job.restore(tmp_path, kind.other, edits=[Drop(head), Add(head)])
    moments = {p: x for p, x in arrays(reset.state).items() if "/mu/" in p}
    assert {bool(x.any()) for p, x in moments.items() if "head" in p} == {False}
    assert {bool(x.any()) for p, x in moments.items() if "head" not in p} == {True}


def test_a_frozen_leaf_comes_from_the_base_and_is_checked(kind, job, tmp_path):
    def wrong():
        def spoil(keys, leaf):
            return leaf + 1 if keys[0].name == "teacher" else leaf

        return jax.tree.map_with_path(spoil, kind.other())

    state = kind.trained()
    plain_orbax.save_tree(tmp_path / "base", {"teacher": state.teacher})
    save_borrowing(job, tmp_path / "run", state, tmp_path / "base")
    with pytest.raises(schemagen.MismatchError, match=r"(?s)other Frozen weights.*teacher"):
        job.restore(tmp_path / "run", wrong)
    assert_equal(job.restore(tmp_path / "run", wrong, base=tmp_path / "base").state, state)


def test_a_manager_of_your_own(kind, job, tmp_path):
    tree, abstract = job.to_checkpoint(state := kind.trained()), job.abstract_partition(kind.other)
    assert jax.tree.structure(tree) == jax.tree.structure(abstract)
    plain_orbax.save(tmp_path, 3, state=tree)
    read = plain_orbax.restore(tmp_path, 3, state=abstract).state
    restored = job.from_checkpoint(read, kind.other)
    assert_equal(*(jax.tree.map(_as_array, x) for x in (restored, state)))


def _as_array(leaf):
    return leaf if callable(leaf) else jax.numpy.asarray(leaf)


def test_partition_and_merge(kind, job):
    parts = job.partition(state := kind.trained())
    assert type(parts.params) is type(state)
    assert list(arrays(parts.teacher)) == ["teacher"]
    assert sum(len(jax.tree.leaves(part)) for part in vars(parts).values()) == len(arrays(state))
    merged = job.merge(parts)
    assert jax.tree.structure(merged) == jax.tree.structure(state)
    assert bits(arrays(merged)) == bits(arrays(state))
    with pytest.raises(schemagen.StateError, match=r"(?s)two parts.*teacher"):
        job.merge(job.Parts(**vars(parts) | {"scratch": job.partition(kind.other()).teacher}))


def test_assert_resumes(kind, job):
    assert_resumes(job, kind.make, kind.train_step)
    lossy = generate(kind.fields.replace("OptState", "Ephemeral"))
    with pytest.raises(AssertionError, match="differ in"):
        assert_resumes(lossy, kind.make, kind.train_step)


def test_lock_lint_and_breaking(kind, project):
    def declare(last, fields=kind.fields, options=""):
        make = f"tests.support.kinds.{kind.make.__name__}"
        project.write("model.py", f"import tests.support.kinds\nmake = lambda: {make}(9, {last!r})")
        project.schema(fields, f'factory="model:make", {options}')
        project.ok("lock")
        project.ok("build")

    declare("head")
    assert project.rules("lint") == set()
    project.commit()
    project.load().save("run", state := kind.trained())

    declare("head", kind.fields.replace("OptState", "Ephemeral"))
    assert project.rules("breaking", "--against", "HEAD") == {"leaf-no-longer-saved"}

    declare("top")
    result = project.run("breaking", "--against", "HEAD")
    edits = re.findall(r"Rename\(.*\),", result.out)
    assert (result.code, len(edits)) == (1, len(kind.layers)), result.out
    declare("top", options=f"version=2, migrations={{2: [{''.join(edits)}]}}")
    project.ok("breaking", "--against", "HEAD")
    restored = project.load().restore("run", lambda: kind.make(9, "top")).state
    expected = {path.replace("head", "top"): x for path, x in arrays(state).items()}
    assert_same_arrays(arrays(restored), expected, ["scratch"])


def test_init_fits_it(kind, project):
    project.ok("init", kind.factory, "--name", "job")
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    job, state = project.load(), kind.trained()
    job.save("run", state)
    restored = job.restore("run", kind.other)
    assert_same_arrays(arrays(restored.state), arrays(state))
    parts = job.partition(state)
    assert restored.step == 3
    assert any("head" in path for path in arrays(parts.params))
    assert all("/mu/" not in path for path in arrays(parts.params))
    assert any("/mu/" in path for path in arrays(parts.opt_state))


def test_a_module_in_a_tuple_is_updated_in_place_and_keeps_its_ties(tmp_path):
    def make(seed):
        encoder, decoder = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed + n)) for n in (0, 1))
        decoder.kernel = encoder.kernel
        return (encoder, {"decoder": decoder}, seed)

    job = generate("all: Aux = Aux()")
    job.save(tmp_path, make(1), step=1)
    live = make(5)
    for restored in (
        job.restore(tmp_path, lambda: make(5)).state,
        job.restore(tmp_path, live).state,
    ):
        assert restored[0].kernel is restored[1]["decoder"].kernel
        assert_same_arrays(arrays(restored), arrays(make(1)))
    assert np.array_equal(live[0].kernel[...], make(1)[0].kernel[...])


@pytest.mark.slow
def test_the_ppo_example_resumes():
    assert_resumes(ppo, ppo_example.make_state, ppo_example.train_step)
