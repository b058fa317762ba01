"""Evaluates single equations of a jaxpr, which is JAX's trace of a function."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal


def read(values: Mapping[Any, Any], var: Any) -> Any:
    """The value of a variable or a literal."""
    if isinstance(var, Literal):
        return var.val
    return values[var]


def evaluate(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """One result for each of the equation's outputs."""
    result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    if eqn.primitive.multiple_results:
        return list(result)
    return [result]
