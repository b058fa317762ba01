"""The real Keras and schemagen take turns on one run, in Keras's own environment: `make interop`.

Keras numbers the names of a model's parts through the process, and its load skips a stored variable
whose name it does not find. So each life clears the session, and has the names of a new process.
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", KERAS_BACKEND="jax")

import keras
import numpy as np

from tests.interop import turns
from tests.support.states import assert_same_arrays, tree_leaves

TURNS, LAST = (2, 4, 5, 7), 9  # In epochs.
X, Y = np.random.default_rng(0).standard_normal((2, 24, 4), np.float32)
ROLES = {
    "trainable_variables": "Params",
    "non_trainable_variables": "Aux",
    "metrics_variables": "Aux",
    "optimizer_variables": "OptState",
    "optimizer_variables/adam/iteration": "Step",
}


def make_model(seed):
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    hidden = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.25)]
    model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(4)])
    schedule = keras.optimizers.schedules.CosineDecay(1e-2, 30)
    model.compile(keras.optimizers.Adam(schedule), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def make_state():
    return make_model(0).get_state_tree()


def fit(model, batches, first, last, *callbacks):
    options = {"batch_size": len(X) // batches, "shuffle": False, "verbose": 0}
    model.fit(X, Y, initial_epoch=first, epochs=last, callbacks=list(callbacks), **options)


def keras_life(batches, save_freq, folder, last, seed):
    if folder.exists():
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        model = keras.saving.load_model(str(folder))
    else:
        model = make_model(seed)
    resumed_at = int(model.optimizer.iterations) // batches
    saver = keras.callbacks.OrbaxCheckpoint(str(folder), save_freq=save_freq, max_to_keep=None)
    fit(model, batches, resumed_at, last, saver)
    return resumed_at, tree_leaves(model.get_state_tree())


def our_life(job, batches, save_freq, folder, last, seed):
    model = make_model(seed)
    with job.open_manager(folder, model.get_state_tree()) as manager:
        restored = manager.restore_or_init()
        model.set_state_tree(restored.state)
        # If Keras names its folders after batches, so does a `save` outside `until`.
        by_epoch = save_freq == "epoch"
        for epoch in manager.until(last) if by_epoch else range(restored.step // batches, last):
            fit(model, batches, epoch, epoch + 1)
            manager.save(model.get_state_tree())


def take_turns(project, batches, save_freq):
    folder, alone, pace = project.root / "run", project.root / "alone", (batches, save_freq)
    first, second, third, fourth = TURNS
    keras_life(*pace, folder, first, 0)
    job = turns.adopt(project, "tests.interop.real_keras:make_state", folder)
    turns.assert_roles(project, ROLES)

    our_life(job, *pace, folder, second, 7)
    resumed_at, _ = keras_life(*pace, folder, third, 8)
    assert resumed_at == second, f"schemagen trained {resumed_at} epochs, not {second}"
    our_life(job, *pace, folder, fourth, 9)
    resumed_at, found = keras_life(*pace, folder, LAST, 10)
    assert resumed_at == fourth
    assert_same_arrays(found, keras_life(*pace, alone, LAST, 0)[1])

    names = sorted((x.name for x in alone.iterdir()), key=int)  # One for each epoch.
    assert {x.name for x in folder.iterdir() if x.name.isdigit()} == set(names)
    turns.assert_same_form(project, folder / names[first - 1], folder / names[second - 1])
    print(f"{batches=}, {save_freq=}: turns after epochs {TURNS} end exact.")


if __name__ == "__main__":
    for batches, save_freq in ((3, 3), (1, "epoch"), (3, "epoch")):
        with turns.new_project() as project:
            take_turns(project, batches, save_freq)
