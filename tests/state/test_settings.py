"""Settings that lie in the state, and numbers that lie outside it."""

from typing import Any

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import schemagen
from tests.support.project import generate

SAVES_ALL = """
params: Params = Params(under="model")
aux: Aux = Aux()
"""


def injected(rate):
    return optax.inject_hyperparams(optax.adamw)(rate, b1=optax.linear_schedule(0.8, 0.9, 5))


def in_a_chain(rate=0.5):
    model = {"w": jnp.ones(3)}
    return {"model": model, "opt_state": optax.chain(optax.clip(1), injected(rate)).init(model)}


def in_nnx(rate=0.5):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return {"model": model, "optimizer": nnx.Optimizer(model, injected(rate), wrt=nnx.Param)}


def in_a_train_state(rate=0.5):
    return TrainState.create(apply_fn=None, params={"w": jnp.ones(3)}, tx=injected(rate))


def with_dropout(rate=0.1, seed=0):
    linear = eqx.nn.Linear(2, 2, key=jax.random.key(seed))
    return {"model": eqx.nn.Sequential([linear, eqx.nn.Dropout(rate), eqx.nn.Dropout(rate)])}


def rate_of(state):
    if isinstance(state, TrainState):
        return state.opt_state.hyperparams["learning_rate"]
    if "optimizer" in state:
        return state["optimizer"].opt_state.hyperparams["learning_rate"][...]
    return state["opt_state"][1].hyperparams["learning_rate"]


def initialised(project, make):
    project.ok("init", f"{__name__}:{make.__name__}", "--name", "job")
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    return project.load()


@pytest.mark.parametrize("make", [in_a_chain, in_nnx, in_a_train_state])
def test_under_inits_schema_a_resume_takes_the_new_rate(project, make):
    job = initialised(project, make)
    job.save("run", make(0.5), step=1)
    assert rate_of(job.restore("run", lambda: make(0.25)).state) == 0.25
    schema = (project.root / "schemas/job.py").read_text()
    assert "hyperparams/b2" in schema
    assert "hyperparams/b1" not in schema  # It has a schedule.


def test_under_inits_schema_dropout_stays_off(project):
    job = initialised(project, with_dropout)
    job.save("run", with_dropout(seed=1), step=1)
    model = job.restore("run", eqx.nn.inference_mode(with_dropout())).state["model"]
    assert model[1].inference is True
    assert (model[0].weight == with_dropout(seed=1)["model"][0].weight).all()
    assert '"model/layers/*/p"' in (project.root / "schemas/job.py").read_text()


@pytest.mark.parametrize("make", [in_a_chain, in_nnx])
@pytest.mark.parametrize("is_live", [True, False])
def test_a_restore_that_overrides_a_rate_warns_once(tmp_path, make, is_live):
    job = generate(SAVES_ALL)
    job.save(tmp_path, make(0.5), step=1)
    job.restore(tmp_path, make() if is_live else make)
    target = make(0.25) if is_live else lambda: make(0.25)
    message = r"learning_rate: stored 0.5, the target has 0.25\n.*Ephemeral.*Drop"
    with pytest.warns(schemagen.SchemagenWarning, match=message) as caught:
        assert rate_of(job.restore(tmp_path, target).state) == 0.5
    assert len(caught) == 1


def test_a_restore_that_turns_dropout_on_warns(tmp_path):
    job = generate(SAVES_ALL)
    job.save(tmp_path, with_dropout(), step=1)
    with pytest.warns(schemagen.SchemagenWarning, match="stored False, the target has True"):
        job.restore(tmp_path, eqx.nn.inference_mode(with_dropout()))


def test_a_rate_that_jit_has_rounded_is_the_same_rate(tmp_path):
    job = generate(SAVES_ALL)
    job.save(tmp_path, jax.jit(lambda state: state)(with_dropout()), step=1)
    assert job.restore(tmp_path, with_dropout).state["model"][1].p == pytest.approx(0.1)


class Trainer(eqx.Module):
    model: Any
    opt_state: Any
    average: float
    log: dict


def test_a_number_that_training_changes_is_no_setting(tmp_path):
    def make(value=0.0):
        model = {"w": jnp.ones(2)}
        log = {"hyperparams": {"ema": value}, "seen": int(value)}
        return Trainer(model, optax.adam(0.1).init(model), value, log)

    with generate(SAVES_ALL).open_manager(tmp_path, make) as manager:
        manager.save(make(3.0), step=1)
        state = manager.restore().state
    assert (state.average, state.log) == (3.0, make(3.0).log)


def test_a_setting_that_is_saved_under_its_whole_path_is_state(tmp_path):
    job = generate(SAVES_ALL + 'rate: Aux = Aux(under="opt_state/1/hyperparams/learning_rate")')
    job.save(tmp_path, in_a_chain(0.125), step=1)
    assert rate_of(job.restore(tmp_path, in_a_chain).state) == 0.125


def test_lint_warns_and_its_mend_lets_the_run_go_on(project):
    factory = f'factory="{__name__}:with_dropout"'
    project.schema(SAVES_ALL.replace("aux: Aux = Aux()", ""), factory)
    project.ok("build")
    project.ok("lock")
    findings = project.findings("lint")
    assert [finding["rule"] for finding in findings] == ["saved-setting"] * 4
    project.load().save("run", with_dropout(0.1, seed=1), step=1)

    message = findings[1]["message"]
    declaration, migration = message.split("`")[1:4:2]
    fields = f'params: Params = Params(under="model")\n{declaration}'
    project.schema(fields, f"{factory}, version=2, migrations={{2: {migration}}}")
    project.ok("build")
    with pytest.warns(schemagen.SchemagenWarning, match="layers/2/p"):
        model = project.load().restore("run", lambda: with_dropout(0.3)).state["model"]
    assert (model[1].p, model[2].p) == (0.3, 0.1)


def test_an_ephemeral_setting_that_training_changes_warns(project):
    with initialised(project, in_a_chain).open_manager("run", in_a_chain) as manager:
        manager.save(in_a_chain(0.5), step=1)
        with pytest.warns(schemagen.SchemagenWarning, match="rate went from 0.5 to 0.25"):
            manager.save(in_a_chain(0.25), step=2)
        manager.save(in_a_chain(0.125), step=3)


class Counting(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.1)
        self.saved = nnx.data(0)
        self.updates = 0


def counting():
    return {"model": Counting()}


@pytest.mark.parametrize("is_live", [True, False])
def test_a_static_number_that_changed_warns_at_the_first_save(tmp_path, is_live):
    target = counting() if is_live else counting
    with generate(SAVES_ALL).open_manager(tmp_path, target) as manager:
        state = manager.restore_or_init().state
        state["model"].updates += 1
        with pytest.warns(schemagen.SchemagenWarning, match="model/updates is 1, and 0 in the"):
            manager.save(state, step=1)
        state["model"].updates += 1
        manager.save(state, step=2)


def test_a_mode_and_a_saved_number_are_not_static_numbers(tmp_path):
    with generate(SAVES_ALL).open_manager(tmp_path, counting) as manager:
        state = manager.restore_or_init().state
        state["model"].eval()
        state["model"].saved += 1
        manager.save(state, step=1)
        assert manager.restore().state["model"].saved == 1


@flax.struct.dataclass
class Annealed:
    model: Any
    temperature: float = flax.struct.field(pytree_node=False)


def test_a_static_field_that_changed_warns(tmp_path):
    manager = generate(SAVES_ALL).open_manager(tmp_path, Annealed(jnp.ones(2), 1.0))
    with manager, pytest.warns(schemagen.SchemagenWarning, match="temperature is 0.5, and 1.0"):
        manager.save(Annealed(jnp.ones(2), 0.5), step=1)
