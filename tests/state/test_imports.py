"""Flax is imported only for a state that has Flax in it. Each test needs a process of its own."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow

FIELDS = """
params: Params = Params(under="params")
weights: Params = Params("nnx.Param", under="model")
opt_state: OptState = OptState(under="opt_state")
step: Step = Step(under="step")
"""


def run_script(project, script):
    project.schema(FIELDS)
    project.ok("build")
    project.write("script.py", textwrap.dedent(script))
    command = [sys.executable, "-W", "error::UserWarning", "script.py"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_plain_pytree_is_saved_and_restored_without_flax(project):
    script = """
        import sys
        from typing import Any, NamedTuple

        import jax
        import optax
        from generated import job

        class State(NamedTuple):
            params: Any
            opt_state: Any
            step: int

        def make(seed=0, step=0):
            params = {"w": jax.random.normal(jax.random.key(seed), (3,))}
            return State(params, optax.adam(0.1).init(params), step)

        for name, build in {"record": make, "dict": lambda *args: make(*args)._asdict()}.items():
            def same(state, *args):
                equal = jax.tree.map(lambda a, b: bool(jax.numpy.all(a == b)), state, build(*args))
                return jax.tree.all(equal)

            job.save(name, build(1, 1))
            assert same(job.restore(name, build).state, 1, 1)
            assert same(job.restore(name, build()).state, 1, 1)
            with job.open_manager(name, build) as manager:
                assert same(manager.restore_or_init().state, 1, 1)
                manager.save(build(2, 2))
            assert same(job.restore(name, build).state, 2, 2)
            assert same(job.from_checkpoint(job.to_checkpoint(build(3, 3)), build), 3, 3)
            assert jax.tree.leaves(job.abstract_partition(build))

        assert job.merge(job.partition(make(1, 4))).step == 4
        assert job.filters.params(("w",), make().params["w"])
        assert "flax" not in sys.modules
        assert "orbax.checkpoint" not in sys.modules
    """
    run_script(project, script)


def test_a_factory_may_import_nnx_only_when_it_is_called(project):
    script = """
        import sys

        import jax.numpy as jnp
        from generated import job

        def make(seed=0):
            from flax import nnx

            return {"model": nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), "step": 0}

        job.save("plain", {"params": jnp.ones(2), "step": 1})
        assert "flax.nnx" not in sys.modules
        with job.open_manager("run", make) as manager:
            first = manager.restore_or_init().state
            assert (first["model"].kernel[...] == make()["model"].kernel[...]).all()
            manager.save(make(1), step=1)
        restored = job.restore("run", make).state
        assert (restored["model"].kernel[...] == make(1)["model"].kernel[...]).all()
    """
    run_script(project, script)


def test_a_train_state_needs_no_nnx_but_the_parts_of_a_mapping_do(project):
    script = """
        import sys

        import jax.numpy as jnp
        import optax
        from flax.training.train_state import TrainState
        from generated import job

        def make(value=0.0):
            params = {"w": jnp.full(2, value)}
            return TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))

        job.save("run", make(3.0), step=1)
        assert job.restore("run", make).state.params["w"].tolist() == [3.0, 3.0]
        assert "flax.nnx" not in sys.modules

        part = job.partition({"params": jnp.ones(2), "step": 1}).params
        assert isinstance(part, sys.modules["flax.nnx"].State)
    """
    run_script(project, script)
