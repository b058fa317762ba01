"""Finds tied weights: two tensors for one leaf, or one tensor for two leaves."""

from collections.abc import Callable, Sequence

from schemagen.plan.paths import quote
from schemagen.weights.draft.families import Family
from schemagen.weights.draft.fits import Guess, find_fits, settle


def tie_tensor(
    tensor: Family, paired: Sequence[Guess], are_copies: Callable[[str, str], bool]
) -> Guess | None:
    """A tensor without a leaf goes to the leaf of a tensor that it equals."""
    for guess in paired:
        other = guess.tensor
        if other._replace(text=tensor.text) != tensor:
            continue
        if all(map(are_copies, tensor.names(), other.names())):
            doubt = f"tied, as it equals {quote(other.text)} in the source"
            return guess._replace(tensor=tensor, doubts=[doubt])
    return None


def tie_leaf(leaf: Family, paired: Sequence[Guess]) -> Guess | None:
    """Files leave out a head that is tied to the embedding, where a model may have a leaf."""
    tables = []
    for guess in paired:
        if len(guess.tensor.shape) == 2 and not guess.tensor.numbers:
            tables.append(guess.tensor)
    for fit in find_fits(tables, [leaf]):
        if fit.tensor_meaning.is_vocabulary and fit.leaf_meaning.is_vocabulary:
            guess = settle(fit)
            doubt = "tied, as it has no tensor of its own; an export needs both leaves to be equal"
            return guess._replace(doubts=[doubt, *guess.doubts])
    return None
