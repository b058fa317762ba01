"""Settings that lie in the state, and numbers that lie outside it."""

import enum
import time
from typing import Any

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import schemagen
from tests.support.project import generate, run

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
    message = r"learning_rate: 0\.5 there, 0\.25 now"
    with pytest.warns(schemagen.SchemagenWarning, match=message) as caught:
        assert rate_of(job.restore(tmp_path, target).state) == 0.5
    assert len(caught) == 1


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


class Counting(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.1)
        self.saved = nnx.data(0)
        self.updates = 0


def counting():
    return {"model": Counting()}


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


def life(job, folder, make, change=None, *, config=None, **options):
    """Resumes, and returns that state. With `change`, it saves the next step after it."""
    with job.open_manager(folder, make, config=config) as manager:
        restored = manager.restore_or_init(**options)
        if change is not None:
            manager.save(change(restored.state) or restored.state, step=restored.number + 1)
    return restored.state


def unchanged(state):
    return state


def lowered(state):
    state["opt_state"][1].hyperparams["learning_rate"] = jnp.float32(0.0625)


@pytest.mark.parametrize("make", [in_a_chain, in_nnx])
def test_a_saved_rate_follows_an_accepted_change_of_the_config(tmp_path, make):
    job = generate(SAVES_ALL)
    life(job, tmp_path, make, unchanged, config={"lr": 0.5})
    with pytest.raises(schemagen.ConfigError, match=r"learning_rate: 0\.5 there, 0\.25 now"):
        life(job, tmp_path, lambda: make(0.25), config={"lr": 0.5})
    for accept in (["lr"], []):
        state = life(
            job, tmp_path, lambda: make(0.25), unchanged, config={"lr": 0.25}, accept=accept
        )
        assert rate_of(state) == 0.25
    assert "learning_rate from 0.5 to 0.25" in run("show", tmp_path).out


@pytest.mark.parametrize("is_ephemeral", [False, True])
def test_a_rate_that_the_loop_has_lowered(project, is_ephemeral):
    job = initialised(project, in_a_chain) if is_ephemeral else generate(SAVES_ALL)
    life(job, "run", in_a_chain, lowered)
    assert rate_of(life(job, "run", in_a_chain, unchanged)) == 0.0625
    assert rate_of(job.restore("run", in_a_chain).state) == 0.0625
    with pytest.raises(schemagen.ConfigError, match=r"0\.0625 there, 0\.25 now, and 0\.5 before"):
        life(job, "run", lambda: in_a_chain(0.25))
    path = "opt_state/1/hyperparams/learning_rate"
    assert rate_of(life(job, "run", lambda: in_a_chain(0.25), accept=[path])) == 0.25


def test_a_step_without_a_record_refuses_only_a_known_setting(tmp_path):
    job = generate(SAVES_ALL)
    job.save(tmp_path, in_a_chain() | {"scale": 2.0}, step=1)
    assert life(job, tmp_path, in_a_chain() | {"scale": 1.0})["scale"] == 2
    with pytest.raises(schemagen.ConfigError, match="learning_rate"):
        life(job, tmp_path, in_a_chain(0.25) | {"scale": 1.0})


def test_a_mode_is_the_targets(tmp_path):
    job = generate(SAVES_ALL)
    life(job, tmp_path, with_dropout, eqx.nn.inference_mode)
    assert life(job, tmp_path, with_dropout)["model"][1].inference is False


class Phase(enum.Enum):
    WARM, ANNEAL = 1, 2


class Vae(nnx.Module):
    def __init__(self, beta=0.0, rate=0.1):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(rate)
        self.beta, self.best, self.phase, self.losses = beta, None, Phase.WARM, []
        self.made_at, self.hf_token = time.time(), "hf_a1b2c3d4e5"


def vae(**options):
    return {"model": Vae(**options), "phase": "warm", "rng": np.random.default_rng(0)}


def anneal(state):
    model = state["model"]
    model.beta += 0.5
    model.best, model.phase, state["phase"] = 0.25, Phase.ANNEAL, "anneal"
    model.losses.append(1.5)
    model.eval()
    state["rng"].spawn(2)


@pytest.mark.parametrize("is_live", [True, False])
def test_what_training_changes_beside_the_leaves_resumes(tmp_path, is_live):
    job = generate(SAVES_ALL)
    for _ in range(2):
        life(job, tmp_path, vae() if is_live else vae, anneal)
    with job.open_manager(tmp_path, vae(rate=0.3) if is_live else lambda: vae(rate=0.3)) as manager:
        state = manager.restore_or_init().state
        model = state["model"]
        assert (model.beta, model.best, model.phase, model.losses) == (
            1,
            0.25,
            Phase.ANNEAL,
            [1.5] * 2,
        )
        assert (state["phase"], model.dropout.rate, model.dropout.deterministic) == (
            "anneal",
            0.3,
            False,
        )
        assert state["rng"].spawn(1)[0].random() == np.random.default_rng(0).spawn(5)[4].random()
        assert manager.rollback(1).state["model"].beta == 0.5
    assert job.restore(tmp_path, vae).state["model"].beta == 0.5
    assert "hf_a1b2" not in (tmp_path / "1/_CHECKPOINT_METADATA").read_text()


def test_a_static_that_both_sides_have_changed(tmp_path):
    life(generate(SAVES_ALL), tmp_path, vae, anneal)
    with pytest.raises(schemagen.ConfigError, match="model/beta"):
        life(generate(SAVES_ALL), tmp_path, lambda: vae(beta=2.0))
    naming = generate(SAVES_ALL + 'beta: Aux = Aux(under="model/beta")')
    assert life(naming, tmp_path, lambda: vae(beta=2.0))["model"].beta == 0.5


def test_a_static_follows_its_module_through_a_rename(tmp_path):
    job = generate("all: Aux = Aux()")
    life(job, tmp_path, lambda: {"old": Vae()}, lambda state: setattr(state["old"], "beta", 3.0))
    edits = [schemagen.Rename("old", "new")]
    assert life(job, tmp_path, lambda: {"new": Vae()}, edits=edits)["new"].beta == 3


def test_a_static_field_of_a_frozen_dataclass_resumes(tmp_path):
    job, target = generate(SAVES_ALL), Annealed(jnp.ones(2), 1.0)
    life(job, tmp_path, target, lambda state: state.replace(temperature=0.5))
    assert (life(job, tmp_path, target).temperature, target.temperature) == (0.5, 1)


def test_the_trained_state_itself_may_be_the_next_managers_target(tmp_path):
    job, state = generate(SAVES_ALL), vae()
    for _ in range(2):
        life(job, tmp_path, state, anneal)
    assert life(job, tmp_path, vae)["model"].beta == 1


@jax.tree_util.register_pytree_node_class
class Affine:
    def __init__(self, **fields):
        vars(self).update(fields)

    def tree_flatten(self):
        return tuple(vars(self).values()), tuple(vars(self))

    @classmethod
    def tree_unflatten(cls, names, children):
        return cls(**dict(zip(names, children, strict=True)))


def test_children_that_have_changed_places_are_refused(tmp_path):
    job = generate(SAVES_ALL)
    job.save(tmp_path, {"model": Affine(scale=jnp.ones(2), shift=jnp.zeros(2))}, step=1)
    swapped = {"model": Affine(shift=jnp.full(2, 9.0), scale=jnp.full(2, 9.0))}
    with pytest.raises(schemagen.MismatchError, match="in another order"):
        job.restore(tmp_path, dict(swapped))
    edits = [schemagen.Rename(f"model/{a}", f"model/{b}") for a, b in ("0t", "10", "t1")]
    assert life(job, tmp_path, swapped, edits=edits)["model"].scale[0] == 1


def test_an_optimizer_state_of_another_class_is_refused(tmp_path):
    def make(tx):
        return {"model": {"w": jnp.ones(2)}, "opt": tx.init({"w": jnp.ones(2)})}

    job = generate('params: Params = Params(under="model")\nopt: OptState = OptState(under="opt")')
    life(job, tmp_path, make(optax.adam(0.1)), unchanged)
    with pytest.raises(schemagen.MismatchError, match=r'ScaleByAdamState.*\n.*accept=\["opt/0"'):
        life(job, tmp_path, make(optax.adabelief(0.1)))
    life(job, tmp_path, make(optax.adabelief(0.1)), accept=["opt/0"])
    life(
        job,
        tmp_path,
        make(optax.adabelief(0.1)),
        edits=[schemagen.Drop("opt"), schemagen.Add("opt")],
    )


@pytest.mark.parametrize("value", [[(1, 0.5)], {3: 1}, {"loss": 0.3}, Phase.ANNEAL, (1, 2)])
@pytest.mark.parametrize("name", ["best", "losses"])
def test_a_static_comes_back_as_what_training_has_made_of_it(tmp_path, name, value):
    job = generate(SAVES_ALL)
    life(job, tmp_path, vae, lambda state: setattr(state["model"], name, value))
    assert repr(getattr(life(job, tmp_path, vae)["model"], name)) == repr(value)
