"""A checkpoint of another size than a migration was written for, or of other replicas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import schemagen
from schemagen import Base, Drop
from tests.support.project import generate
from tests.support.states import assert_same_arrays, tree_leaves

WEIGHTS = 'params: Params = Params(under="model")'


def state(**values):
    return {"model": {name: np.full(2, value, np.float32) for name, value in values.items()}}


def migrated(edits):
    return generate(WEIGHTS, f"version=2, migrations={{2: [{edits}]}}")


def values(restored):
    return {name: array[0] for name, array in restored.state["model"].items()}


@pytest.fixture(params=["orbax", "another schema"])
def save_unversioned(request, tmp_path):
    def save(tree):
        if request.param == "orbax":
            ocp.PyTreeCheckpointer().save(tmp_path / "old", tree)
        else:
            generate(WEIGHTS, name="other").save(tmp_path / "old", tree, step=1)
        return tmp_path / "old"

    return save


def test_only_the_edits_of_a_migration_may_match_nothing(tmp_path):
    generate(WEIGHTS).save(tmp_path / "run", state(a=1), step=1)
    module = migrated('Drop("model/b")')
    assert values(module.restore(tmp_path / "run", state(a=0))) == {"a": 1}
    with pytest.raises(schemagen.MismatchError, match="matches nothing"):
        module.restore(tmp_path / "run", state(a=0), edits=[Drop("model/b")])
    start = Base(tmp_path / "run", edits=[Drop("model/b")])
    manager = module.open_manager(tmp_path / "new", state(a=0))
    with manager, pytest.raises(schemagen.MismatchError, match="matches nothing"):
        manager.restore_or_init(init_from=start)


def test_a_failed_restore_names_the_idle_edits(tmp_path):
    generate(WEIGHTS).save(tmp_path, state(a=1, bias=2), step=1)
    with pytest.raises(schemagen.MismatchError, match=r'match nothing in it:\n  Drop\("model/bais'):
        migrated('Drop("model/bais")').restore(tmp_path, state(a=0))


def test_a_guessed_migration_may_be_for_a_larger_model(save_unversioned):
    module = migrated('Rename("model/a", "model/b"), Rename("model/deep", "model/deeper")')
    assert values(module.restore(save_unversioned(state(a=1)), state(b=0))) == {"b": 1}


def test_a_migration_that_has_already_run_excuses_no_missing_leaf(save_unversioned):
    module = migrated('Rename("model/a", "model/b"), Add("model/head")')
    with pytest.raises(schemagen.MismatchError):
        module.restore(save_unversioned(state(b=1)), state(b=0, head=0))


def test_a_migration_that_has_already_run_resets_nothing(save_unversioned):
    module = migrated('Rename("model/a", "model/b"), Drop("model/head"), Add("model/head")')
    restored = module.restore(save_unversioned(state(b=1, head=2)), state(b=0, head=0))
    assert values(restored) == {"b": 1, "head": 2}


def test_a_doubtful_add_is_refused_until_edits_say_so(save_unversioned):
    module = migrated('Drop("model/a"), Add("model/head")')
    old = save_unversioned(state(b=1))
    with pytest.raises(schemagen.MismatchError, match=r'Add\("model/head"\) would leave leaves'):
        module.restore(old, state(b=0, head=7))
    restored = module.restore(old, state(b=0, head=7), edits=[schemagen.Add("model/head")])
    assert values(restored) == {"b": 1, "head": 7}


@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2)])
@pytest.mark.parametrize("step_role", ["Step", "Aux"])
@pytest.mark.four_devices
def test_the_advice_for_other_replicas_gives_equal_ones(tmp_path, before, after, step_role):
    module = generate(f"""
        params: Params = Params(under="params")
        opt_state: OptState = OptState(under="opt")
        step: {step_role} = {step_role}(under="step")
    """)
    adam = optax.adam(0.1)

    def replicated(seed, devices):
        def init(_):
            params = {"w": jax.random.normal(jax.random.key(seed), (3, 5)), "b": jnp.ones(5)}
            return {"params": params, "opt": adam.init(params), "step": jnp.int32(0)}

        return jax.pmap(init)(np.arange(devices))

    @jax.pmap
    def update(old):
        updates, opt = adam.update(old["params"], old["opt"])
        params = optax.apply_updates(old["params"], updates)
        return {"params": params, "opt": opt, "step": old["step"] + 1}

    trained = update(replicated(1, before))
    module.save(tmp_path, trained, step=1)
    target = replicated(99, after)
    with pytest.raises(schemagen.MismatchError) as caught:
        module.restore(tmp_path, target)
    message = str(caught.value)
    assert "Resize" not in message
    assert "ensemble under `vmap`" in message

    advice = message.partition("you build now:\n")[2].partition("\nThen")[0]
    names = {
        "jax": jax,
        "jnp": jnp,
        "restore": module.restore,
        "directory": tmp_path,
        "target": target,
    }
    for line in advice.splitlines():
        exec(line.strip(), names)
    expected = tree_leaves(jax.device_get(update(trained)))
    resumed = tree_leaves(jax.device_get(update(names["state"])))
    for replica in range(after):
        assert_same_arrays(
            {path: array[replica] for path, array in resumed.items()},
            {path: array[0] for path, array in expected.items()},
        )


def test_a_larger_table_is_no_change_of_replicas(tmp_path):
    module = generate(WEIGHTS)
    module.save(tmp_path, {"model": {"table": np.ones((2, 3), np.float32)}}, step=1)
    with pytest.raises(schemagen.MismatchError, match=r'Resize\("model"\)'):
        module.restore(tmp_path, {"model": {"table": np.zeros((4, 3), np.float32)}})
