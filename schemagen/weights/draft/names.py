"""Infers an array's place in a model from its name, only to rank the guesses of a draft.

A `Family` is a group of arrays whose names differ only in their layer numbers, as "h.{l}.bias".
"""

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from schemagen.plan.mappings import VARIABLE
from schemagen.weights.draft.families import Family

# What PyTorch, Flax and their users call the same thing.
_SPELLINGS = {
    "weight": "kernel scale w weights",
    "bias": "b beta",
    "var": "variance",
    "norm": "ln rms bn gn layernorm rmsnorm batchnorm groupnorm",
    "gain": "ls lambda layerscale",
    "embed": "emb embedding embeddings embedder",
    "token": "tok tokens word vocab",
    "token embed": "wte shared",
    "position": "pos positions positional",
    "position embed": "wpe",
    "relative": "rel relpos",
    "cls": "class",
    "encoder": "enc",
    "decoder": "dec",
    "attn": "attention att mha sa selfattn",
    "cross": "xattn crossattn crossattention ca src memory",
    "mlp": "ffn ff feedforward",
    "query": "q wq",
    "key": "k wk",
    "value": "v wv",
    "up": "wi intermediate expand",
    "out": "o wo output down",
    "proj": "projection",
    "head": "lm logits classifier unembed",
    "shortcut": "downsample",
    "1": "first",
    "2": "second",
    "3": "third",
}
_PHRASES = {  # Replaced after the spellings, within one segment of a name.
    "encoder decoder attn": "cross",
    "encoder attn": "cross",
    "cross attn": "cross",
    "x attn": "cross",
    "multi head": "",
    "pre norm": "norm 1",
    "post norm": "norm 2",
    "dense relu dense": "mlp",
    "feed forward": "mlp",
    "layer weight": "gain",  # "layer scale", after "scale" has become "weight".
    "up 0": "gate",  # T5's "wi_0".
}
_FILLERS = {"model", "params", "transformer", "layer", "layers", "block", "blocks", "h", "c"}
_PARAMETERS = ("weight", "bias", "mean", "var")
# The first of these words that a name contains gives its module: "patch_embed/norm" is a norm.
_MODULES = ("norm", "gain", "patch", "conv", "relative", "position", "cls", "mask", "head", "embed")
_QKV = {"query", "key", "value"}
_LINEAR = {"fc", "linear", "dense"}

# What numbered siblings such as norm1 and norm2 usually stand for, by how many there are.
_ORDINALS = {2: ("first", "last"), 3: ("first", "middle", "last")}
_SUBLAYERS = {"first": "attn", "middle": "cross", "last": "mlp"}
_MLP_PROJECTIONS = {2: ("up", "out"), 3: ("gate", "out", "up")}


class Traits(NamedTuple):
    """The facts that a name gives about an array's place in a model. Unknown ones are None."""

    stack: str | None  # The encoder or the decoder.
    sublayer: str | None  # Attention, cross-attention or the MLP.
    projection: str | None
    parameter: str | None
    ordinal: str | None
    module: str | None


class Meaning(NamedTuple):
    """The normalised words of a name, and the traits that they imply."""

    words: tuple[str, ...]
    traits: Traits

    @property
    def subject(self) -> set[str]:
        """The words that tell one module from another."""
        return {word for word in self.words if word not in _PARAMETERS and not word.isdigit()}

    @property
    def is_vocabulary(self) -> bool:
        """Whether the array has a row for each token, as an embedding and a head do."""
        subject = self.subject
        if subject & {"position", "relative", "patch", "type"}:
            return False
        return bool(subject & {"embed", "token", "head"}) or subject - {"decoder"} == {"out"}


def _usual_words() -> dict[str, str]:
    usual = {}
    for word, spellings in _SPELLINGS.items():
        usual.update(dict.fromkeys(spellings.split(), word))
    return usual


_USUAL = _usual_words()


def words_of(text: str) -> tuple[str, ...]:
    """Returns the words of a name, each in its usual spelling."""
    words = []
    for segment in re.split("[./]", VARIABLE.sub("", text)):
        written = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]{1,18}", segment)
        usual = " ".join(_USUAL.get(word.lower(), word.lower()) for word in written)
        for phrase, word in _PHRASES.items():
            usual = re.sub(rf"\b{phrase}\b", word, usual)
        words += [word for word in usual.split() if word not in _FILLERS]
    return tuple(words)


def interpret(families: Sequence[Family]) -> dict[Family, Meaning]:
    """Returns the meaning of each family's name.

    The names are read together, since the 1 of "norm1" means something only beside "norm2".
    """
    words = {family: words_of(family.text) for family in families}
    siblings = defaultdict(list)
    for family in families:
        siblings[re.sub("[0-9]+", "#", " ".join(words[family]))].append(family)

    meanings = {}
    for group in siblings.values():
        group.sort(key=lambda family: _numbers(words[family]))
        is_numbered = bool(_numbers(words[group[0]]))
        for place, family in enumerate(group):
            traits = _traits(words[family])
            if is_numbered and len(group) in _ORDINALS:
                traits = _with_place(traits, words[family], place, len(group))
            meanings[family] = Meaning(words[family], traits)
    return _with_stacks(meanings)


def _with_stacks(meanings: dict[Family, Meaning]) -> dict[Family, Meaning]:
    """Marks which families lie in the encoder and which in the decoder, if no name says so.

    Of two stacks of attention layers, the one with cross-attention is the decoder.
    """
    attending = set()
    crossing = set()
    for meaning in meanings.values():
        if meaning.traits.stack is not None:
            return meanings
        if meaning.traits.sublayer == "attn":
            attending.add(meaning.words[0])
        elif meaning.traits.sublayer == "cross":
            crossing.add(meaning.words[0])
    if len(attending) != 2 or len(crossing) != 1 or not crossing < attending:
        return meanings

    stacks = dict.fromkeys(attending, "encoder") | dict.fromkeys(crossing, "decoder")
    placed = dict(meanings)
    for family, (words, traits) in meanings.items():
        if words:
            placed[family] = Meaning(words, traits._replace(stack=stacks.get(words[0])))
    return placed


def _numbers(words: Sequence[str]) -> list[int]:
    return [int(word) for word in words if word.isdigit()]


def _traits(words: Sequence[str]) -> Traits:
    module = _module(words)
    sublayer = _sublayer(words, module)
    projection = _last_of(words, _QKV)
    if projection is None and module is None:
        projection = _projection(words, sublayer)
    parameter = None
    if words and words[-1] in _PARAMETERS:
        parameter = words[-1]
    stack = _last_of(words, {"encoder", "decoder"})
    return Traits(stack, sublayer, projection, parameter, None, module)


def _last_of(words: Sequence[str], wanted: set[str]) -> str | None:
    for word in reversed(words):
        if word in wanted:
            return word
    return None


def _module(words: Sequence[str]) -> str | None:
    for module in _MODULES:
        if module in words:
            return module
    return None


def _sublayer(words: Sequence[str], module: str | None) -> str | None:
    present = set(words)
    if "cross" in present:
        return "cross"
    if "mlp" in present:
        return "mlp"
    if module == "norm":
        if {"post", "attn"} <= present or "final" in present:
            return "mlp"
        if "input" in present:
            return "attn"
    if present & {"attn", "self", *_QKV}:
        return "attn"
    if present & {"up", "gate", *_LINEAR}:
        return "mlp"
    return None


def _projection(words: Sequence[str], sublayer: str | None) -> str | None:
    named = _last_of(words, {"gate", "up", "out"})
    if named or sublayer is None or _numbers(words[-2:]):
        return named
    if sublayer == "mlp" and _last_of(words, {"in", "fc"}):
        return "up"
    if "proj" in words:
        return "out"
    return None


def _with_place(traits: Traits, words: Sequence[str], place: int, siblings: int) -> Traits:
    """Adds the traits that follow from a module's place among its numbered siblings."""
    ordinal = _ORDINALS[siblings][place]
    traits = traits._replace(ordinal=ordinal)
    if traits.sublayer is None and traits.module != "conv":
        return traits._replace(sublayer=_SUBLAYERS[ordinal])
    if ordinal == "last" and re.search("attn [0-9]", " ".join(words)):
        return traits._replace(sublayer="cross")
    if traits.sublayer == "mlp" and traits.module is None and traits.projection is None:
        return traits._replace(projection=_MLP_PROJECTIONS[siblings][place])
    return traits


def contradict(tensor: Traits, leaf: Traits, rank: int) -> bool:
    """Returns whether the names rule a pair out, however well the shapes fit."""
    if _differ(tensor.stack, leaf.stack):
        return True
    if _differ(tensor.projection, leaf.projection) and {tensor.projection, leaf.projection} & _QKV:
        return True
    # Only vectors are ruled out by "weight" against "bias", since a table of position biases,
    # which has a higher rank, may go by either name.
    return rank == 1 and _differ(tensor.parameter, leaf.parameter)


def disagree(tensor: Meaning, leaf: Meaning) -> bool:
    """Returns whether the names speak against a pair, or have nothing in common."""
    agreements = 0
    for ours, theirs in zip(tensor.traits, leaf.traits, strict=True):
        if _differ(ours, theirs):
            return True
        if ours and ours == theirs and ours not in _PARAMETERS:
            agreements += 1
    if agreements or not tensor.subject or not leaf.subject:
        return False
    return not tensor.subject & leaf.subject


def _differ(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and first != second


def similarity(tensor: Meaning, leaf: Meaning) -> float:
    """Scores how alike two names are: by traits first, then shared words, then shared letters."""
    score = 0.0
    for ours, theirs in zip(tensor.traits, leaf.traits, strict=True):
        if _differ(ours, theirs):
            score -= 1
        elif ours != theirs:
            score -= 0.1
        elif ours is not None:
            score += 1
    if (tensor.traits.module == "norm") != (leaf.traits.module == "norm"):
        score -= 1

    all_words = {*tensor.words, *leaf.words}
    shared_words = set(tensor.words) & set(leaf.words)
    score += len(shared_words) / max(len(all_words), 1)
    letters = difflib.SequenceMatcher(None, " ".join(tensor.words), " ".join(leaf.words))
    return score + letters.ratio() / 2
