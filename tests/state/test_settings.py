"""Settings that lie in the state, and numbers that lie outside it."""

import enum
import itertools
import json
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
from tests.support.states import Bag

SAVES_ALL = """
params: Params = Params(under="model")
aux: Aux = Aux()
"""
WITH_OPTIMIZER = SAVES_ALL + 'opt_state: OptState = OptState(under=["opt_state", "optimizer"])\n'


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
def test_a_restore_returns_the_saved_rate(tmp_path, make, is_live):
    job = generate(WITH_OPTIMIZER)
    job.save(tmp_path, make(0.5), step=1)
    target = make(0.25) if is_live else lambda: make(0.25)
    assert rate_of(job.restore(tmp_path, target).state) == 0.5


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
    job = generate(WITH_OPTIMIZER)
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
    job = initialised(project, in_a_chain) if is_ephemeral else generate(WITH_OPTIMIZER)
    life(job, "run", in_a_chain, lowered)
    assert rate_of(life(job, "run", in_a_chain, unchanged)) == 0.0625
    assert rate_of(job.restore("run", in_a_chain).state) == (0.5 if is_ephemeral else 0.0625)
    with pytest.raises(schemagen.ConfigError, match=r"0\.0625 there, 0\.25 now, and 0\.5 before"):
        life(job, "run", lambda: in_a_chain(0.25))
    path = "opt_state/1/hyperparams/learning_rate"
    assert rate_of(life(job, "run", lambda: in_a_chain(0.25), accept=[path])) == 0.25


def test_a_step_without_a_record_refuses_only_a_known_setting(tmp_path):
    job = generate(WITH_OPTIMIZER)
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
    assert job.restore(tmp_path, vae).state["model"].beta == 0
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


def test_only_what_training_has_changed_is_stored(tmp_path):
    life(generate(SAVES_ALL), tmp_path, vae, lambda state: setattr(state["model"], "beta", 3.0))
    metadata = json.loads((tmp_path / "1/_CHECKPOINT_METADATA").read_text())
    assert metadata["custom_metadata"]["schemagen"]["notes"]["statics"] == {"model/beta": [0, 3]}


def test_a_rollback_resets_a_static_that_changed_only_later(tmp_path):
    with generate(SAVES_ALL).open_manager(tmp_path, vae()) as manager:
        state = manager.restore_or_init().state
        manager.save(state, step=1)
        anneal(state)
        manager.save(state, step=2)
        model = manager.rollback(1).state["model"]
    assert (model.beta, model.best, model.losses) == (0, None, [])


def test_a_static_that_the_factory_never_gives_twice_resumes(tmp_path):
    job = generate(SAVES_ALL)
    for _ in range(2):
        life(job, tmp_path, vae, lambda state: setattr(state["model"], "made_at", 5.0))
    assert life(job, tmp_path, vae)["model"].made_at == 5


def test_an_aux_scalar_is_state_whatever_the_factory_gives(tmp_path):
    def make(now):
        return lambda: {"model": jnp.ones(2), "started": now, "noise": jnp.float32(now / 7)}

    life(generate(SAVES_ALL), tmp_path, make(1.8e9), unchanged)
    state = life(generate(SAVES_ALL), tmp_path, make(1.8e9 + 3600))
    assert (state["started"], state["noise"]) == (1.8e9, np.float32(1.8e9 / 7))


def moded(training=True):
    return {"model": Bag(w=nnx.Param(jnp.ones(2)), training=training, decode=True)}


@pytest.mark.parametrize(("role", "resumes_as"), [("Ephemeral", True), ("Aux", False)])
def test_a_bool_that_training_has_changed_needs_a_declaration(project, role, resumes_as):
    def evaluate(state):
        state["model"].w[...] += 1
        state["model"].eval(training=False)

    advice = rf'{role}\(under=\["model/training"\]\)'
    for change in (evaluate, None):  # The save, and then the restart.
        with pytest.raises(schemagen.StateError, match=advice):
            life(generate(SAVES_ALL), "run", moded, change)
    fields = f'all: Params = Params()\nmode: {role} = {role}(under="model/training")'
    project.schema(fields, f'factory="{__name__}:moded"')
    project.ok("build")
    project.ok("lock")
    assert project.findings("lint") == []
    life(project.load(), "run", moded, evaluate)
    model = life(project.load(), "run", moded)["model"]
    assert (model.w[0], model.training) == (3, resumes_as)


def test_restore_never_puts_a_static_back(tmp_path):
    job = generate(SAVES_ALL + 'decode: Aux = Aux(under="model/decode")')
    life(job, tmp_path, moded, lambda state: state["model"].set_attributes(decode=False))
    assert job.restore(tmp_path, moded).state["model"].decode is True


def test_a_changed_text_that_looks_like_a_token_is_not_stored_unasked(tmp_path):
    token = "Zq8xK2mP9vT4bN7cL1wR5yH3"
    with pytest.raises(schemagen.StateError, match="model/best"):
        life(
            generate(SAVES_ALL), tmp_path, vae, lambda state: setattr(state["model"], "best", token)
        )
    assert token not in (tmp_path / "1/_CHECKPOINT_METADATA").read_text()


def with_batch_norm():
    model, norms = eqx.nn.make_with_state(eqx.nn.BatchNorm)(100_000, "batch", mode="ema")
    return {"model": model, "norms": norms}


def test_the_state_of_equinox_is_leaves_and_no_static_value(tmp_path):
    def count(state):
        state["norms"] = jax.tree.map(lambda x: jnp.full_like(x, next(values) // 3), state["norms"])

    job, values = generate(SAVES_ALL), itertools.count(3)
    for _ in range(3):
        life(job, tmp_path / "run", with_batch_norm, count)
    schemagen.average(tmp_path / "run", tmp_path / "mean", last=3)
    mean = job.restore(tmp_path / "mean", with_batch_norm).state["norms"]
    assert [x[0] for x in jax.tree.leaves(mean) if x.ndim] == [2, 2]
    assert (tmp_path / "run/3/_CHECKPOINT_METADATA").stat().st_size < 10_000


class Ordered(dict):
    pass


jax.tree_util.register_pytree_node(
    Ordered,
    lambda x: (list(x.values()), tuple(x)),
    lambda keys, xs: Ordered(zip(keys, xs, strict=True)),
)


@pytest.mark.parametrize("is_one_array", [False, True])
def test_a_dict_subclass_whose_keys_come_in_another_order_is_refused(tmp_path, is_one_array):
    def make(keys):
        zeros = jnp.zeros(2)
        return {"model": Ordered(dict.fromkeys(keys, zeros if is_one_array else zeros + 0))}

    job = generate(SAVES_ALL)
    job.save(tmp_path, {"model": Ordered(a=jnp.ones(2), b=jnp.full(2, 2.0))}, step=1)
    assert job.restore(tmp_path, lambda: make("ab")).state["model"]["b"][0] == 2
    with pytest.raises(schemagen.MismatchError, match="in another order"):
        job.restore(tmp_path, lambda: make("ba"))


def test_moments_that_the_first_update_widens_are_explained(tmp_path):
    def make():
        model = {"w": jnp.ones(2, jnp.bfloat16)}
        return {"model": model, "opt_state": optax.adam(0.1).init(model)}

    def update(state):
        state["opt_state"] = optax.adam(0.1).update({"w": jnp.ones(2)}, state["opt_state"])[1]

    with pytest.raises(schemagen.MismatchError, match=r"first update widens.*mu_dtype"):
        life(generate(WITH_OPTIMIZER), tmp_path, make, update)
