"""The state in `stored/`. Its values follow from a formula, so no library can change them.

`python -m tests.release.state tests/release/stored/VERSION` writes a new release's samples.
Those of earlier releases are never written again.
"""

import os
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import schemagen
from tests.support import plain_orbax
from tests.support.project import FIELDS, Project
from tests.support.states import Bag, Counter, with_optimizer

LAYOUTS = ("native", "maxtext", "linen")
EXTRAS = {"epoch": 2}
CONFIG = {"optimizer": {"lr": 0.1}}
MAPPINGS = """{"hf": [Tensor("h.{l}", "model/layers/{l}/kernel", "o i -> i o"), Add("teacher")]}"""


def make(offset=0):
    def ramp(*shape):
        return np.arange(np.prod(shape, dtype=int)).reshape(shape) + offset

    model = Bag(
        layers=nnx.List(
            [Bag(kernel=nnx.Param(jnp.asarray(ramp(2, 3) + i, jnp.bfloat16))) for i in range(2)]
        ),
        mean=nnx.BatchStat(jnp.asarray(ramp(3), jnp.float32)),
        key=nnx.RngKey(jax.random.wrap_key_data(ramp(2).astype(np.uint32))),
        tokens=Counter(np.array(5_000_000_000 * offset)),
        cache=nnx.Cache(jnp.zeros(2)),
    )
    state = with_optimizer(model, optax.adam(0.1), nnx.Param)
    for _, variable in nnx.to_flat_state(nnx.state(state["optimizer"])):
        variable.set_value(jnp.asarray(ramp(*variable.shape), variable.dtype))
    return state | {"teacher": nnx.Param(jnp.arange(4.0))}


def write_copies(module, root):
    """One that holds its Frozen values, and one of a tree that plain Orbax wrote."""
    with tempfile.TemporaryDirectory() as folder:
        plain_orbax.save_tree(f"{folder}/base", {"teacher": make()["teacher"][...]})
        schemagen.copy(root / "checkpoints/native", root / "copies/whole", base=f"{folder}/base")
        plain_orbax.save(f"{folder}/plain", 3, state=module.to_checkpoint(make(3)))
        schemagen.copy(f"{folder}/plain", root / "copies/plain")


def default_config():
    return CONFIG


def write_thinned(module, root):
    """A run whose schema declares its config and extras. Step 1 is deleted, and 2 is thinned."""
    with module.open_manager(root, make, config=CONFIG, keep_every=2, thin=True) as manager:
        manager.restore_or_init()
        for step in (1, 2, 3):
            manager.save(make(step), extras=EXTRAS)


def write(root):
    project = Project(root)
    fields = (
        FIELDS
        + 'teacher: Frozen = Frozen(under="teacher")\nn: Aux = Aux("tests.support.states.Counter", under="model")\n'
    )
    history = 'version=2, migrations={2: [Rename("model/average", "model/mean")]}'
    history += f", mappings={MAPPINGS}"
    for layout in LAYOUTS:
        project.schema(
            fields, f'layout="{layout}", factory="tests.release.state:make", {history}', layout
        )
    sizes = {"small": "tests.release.state:make", "large": "tests.release.state:make"}
    project.schema(fields, f"factory={sizes}", "sizes")
    declared = FIELDS + 'rest: Aux = Aux(under="teacher")\nepoch: Extra[int] = Extra(default=0)\n'
    options = 'factory="tests.release.state:make", config="tests.release.state:default_config"'
    project.schema(declared, options, "declared")
    project.ok("build")
    project.ok("lock")
    for layout in LAYOUTS:
        options = {"extras": EXTRAS, "metrics": {"loss": 0.5}, "config": CONFIG}
        project.load(layout).save(root / "checkpoints" / layout, make(3), **options)
    write_copies(project.load("native"), root)
    with project.load("native").open_manager(root / "managed", make, config=CONFIG) as manager:
        manager.restore_or_init(extras=EXTRAS)
        for step in (3, 4):
            manager.save(make(step))
        manager.rollback(3)  # Which leaves a record.
    schemagen.add_metrics(root / "managed", 3, {"loss": 0.25})
    write_thinned(project.load("declared"), root / "thinned")
    for marker in root.rglob("commit_success.txt"):  # Orbax puts the absolute path there.
        marker.write_text(marker.read_text().replace(f"{root}{os.sep}", ""))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
