"""Optimizers whose states differ in structure."""

import jax
import optax


def _is_matrix(params):
    return jax.tree.map(lambda p: p.ndim > 1, params)


def _labels(params):
    return jax.tree.map(lambda p: "matrix" if p.ndim > 1 else "vector", params)


def optimizers(rate):
    return {
        "sgd": optax.sgd(rate),
        "momentum": optax.sgd(rate, momentum=0.9),
        "adam": optax.adam(rate),
        "adamw": optax.adamw(rate),
        "clip_adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)),
        "adafactor": optax.adafactor(rate, min_dim_size_to_factor=2),
        "lion": optax.lion(rate),
        "rmsprop": optax.rmsprop(rate),
        "adagrad": optax.adagrad(rate),
        "lamb": optax.lamb(rate),
        "multi_steps": optax.MultiSteps(optax.adamw(rate), 2).gradient_transformation(),
        "inject_hyperparams": optax.inject_hyperparams(optax.adamw)(rate),
        "multi_transform": optax.multi_transform(
            {"matrix": optax.adam(rate), "vector": optax.sgd(rate)}, _labels
        ),
        "masked": optax.masked(optax.adam(rate), _is_matrix),
        "apply_if_finite": optax.apply_if_finite(optax.adam(rate), 3),
        "muon": optax.contrib.muon(rate),
        "schedule_free_adamw": optax.contrib.schedule_free_adamw(rate),
    }


def with_both_rates():
    rates = {"schedule": optax.linear_schedule(0.1, 0.01, 9), "constant": 0.05}
    return {f"{n}-{kind}": tx for kind, rate in rates.items() for n, tx in optimizers(rate).items()}
