"""What a schema makes of states that a release refused or misread."""

import json
import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx, struct

import schemagen
from tests.support import kinds, plain_orbax
from tests.support.project import FIELDS, generate
from tests.support.states import (
    Bag,
    Net,
    assert_same,
    assert_same_arrays,
    leaves,
    make_state,
    nudge,
    other_seed,
    trained,
    tree_leaves,
)


@struct.dataclass
class Averaged:
    step: Any
    params: Any
    opt_state: Any
    ema_params: Any


def averaged(seed=9):
    weights = [{"w": jnp.full(2, seed + x)} for x in (0.0, 0.25, 0.5)]
    return Averaged(jnp.asarray(seed), *weights)


def test_the_schema_decides_what_a_field_of_a_train_state_is(project):
    fields = 'weights: Params = Params(under="ema_params")\nstep: Step = Step(under="step")'
    project.schema(fields, f'factory="{__name__}:averaged"')
    project.ok("build")
    project.ok("lock")
    (job := project.load()).save("run", averaged(1))
    assert job.restore("run", averaged).state.opt_state["w"][0] == 1.25
    only = job.restore("run", averaged, only=["weights"]).state
    assert (only.ema_params["w"][0], only.opt_state["w"][0]) == (1.5, 9.25)
    assert project.rules("lint") == {"unclaimed-leaf"} and project.run("lint").code == 0


def test_a_train_state_keeps_its_tree_less_what_is_not_saved(module, tmp_path):
    kind = kinds.KINDS["linen"]
    generate(kind.fields).save(tmp_path / "own", kind.trained())
    module.save(tmp_path / "whole", kind.trained())
    plain_orbax.save(tmp_path / "orbax", 3, state=kind.trained())
    own, whole, orbax = (
        plain_orbax.structure(tmp_path / x / "3/state") for x in ("own", "whole", "orbax")
    )
    assert whole == orbax
    assert own == {
        keys: None if keys[0].key in ("teacher", "scratch") else x for keys, x in orbax.items()
    }
    back = module.restore(tmp_path / "whole", kind.other).state
    assert_same_arrays(tree_leaves(back), tree_leaves(kind.trained()))


def stats(seed=9):
    return {
        "model": Bag(stats=nnx.Variable({"mean": jnp.full(2, seed), "last": jnp.full(2, seed)}))
    }


def test_a_selector_reaches_inside_a_variable_for_lint_and_the_runtime_alike(project):
    fields = 'aux: Aux = Aux(under="model")\nlast: Ephemeral = Ephemeral(under="model/stats/last")'
    project.schema(fields, f'factory="{__name__}:stats"')
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    locked = json.loads((project.root / "schemas/job.lock").read_text())["leaves"]
    assert {x["path"]: x["collection"] for x in locked} == {
        "model/stats/last": "last",
        "model/stats/mean": "aux",
    }
    (job := project.load()).save("run", stats(1), step=1)
    restored = job.restore("run", stats).state["model"].stats.get_value()
    assert (restored["mean"][0], restored["last"][0]) == (1, 9)
    assert list(leaves(job.partition(stats()).last)) == ["model/stats/last"]
    assert_same(job.merge(job.partition(stats(1))), stats(1))


def test_an_ensemble_has_one_step(module, tmp_path):
    def make(seed):
        def member(key):
            model = nnx.Linear(2, 2, rngs=nnx.Rngs(key))
            return {
                "model": model,
                "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param),
            }

        return nnx.vmap(member)(jax.random.split(jax.random.key(seed), 3))

    def train(member):
        nudge(member, 3)

    state = make(1)
    nnx.vmap(train)(state)
    module.save(tmp_path, state)
    restored = module.restore(tmp_path, lambda: make(2))
    assert (restored.step, restored.path.name) == (3, "3")
    assert_same(restored.state, state)
    state["optimizer"].step[...] += jnp.arange(3, dtype=jnp.uint32)
    for options in ({}, {"step": 4}):
        with pytest.raises(schemagen.StateError, match="different counts, such as 3 and 5"):
            module.save(tmp_path, state, **options)


def test_errors_give_the_mend(module, tmp_path):
    module.save(tmp_path, trained())
    with pytest.raises(schemagen.RoutingError, match=re.escape('pass {"model": model}')):
        module.restore(tmp_path, Net(nnx.Rngs(0)))
    with pytest.raises(schemagen.StateError, match=r"'config'.*lambda: make\(config\)"):

        def make(config):
            return other_seed()

        module.restore(tmp_path, make)
    edits = [schemagen.Drop("optimizer/opt_state"), schemagen.Add("optimizer/opt_state")]
    with pytest.raises(schemagen.MismatchError, match="as for plain SGD, leave it out"):
        module.restore(tmp_path, lambda: make_state(tx=optax.sgd(0.1)), edits=edits)
    assert (
        module.restore(tmp_path, lambda: make_state(tx=optax.sgd(0.1)), edits=edits[:1]).step == 3
    )


def test_a_jitted_factory_is_no_state(tmp_path):
    job = generate(FIELDS + 'all: Aux = Aux(under="w")')
    job.save(tmp_path, {"w": jnp.ones(2)}, step=1)
    for wrap in (jax.jit, kinds.eqx.filter_jit, jax.tree_util.Partial):
        assert job.restore(tmp_path, wrap(lambda: {"w": jnp.zeros(2)})).state["w"].tolist() == [
            1,
            1,
        ]
