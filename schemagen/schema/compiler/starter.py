"""Proposes a first schema for `schemagen init`.

`USUAL` holds the collections of a typical NNX model and optimizer, and `fit` guesses those of a
given state. `starter` renders either as a schema file. `StandIns` lets `init` run a factory that
imports a generated module which does not exist yet.
"""

import importlib.abc
import pathlib
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType

from schemagen.plan import dtypes
from schemagen.plan.inventory import Leaf, UnroutedState
from schemagen.plan.moments import mirror
from schemagen.plan.paths import Path, covers, format_path, is_index, quote, starts_with
from schemagen.plan.spec import ARRAY, MODEL, Collection, Role, Spec, is_a
from schemagen.schema.compiler.emit import FileChange, emit, render
from schemagen.schema.compiler.load import load_schema
from schemagen.schema.compiler.project import Project, configure

_CACHES = ("nnx.Cache", "nnx.Intermediate")

_STEP_NAMES = ("step", "global_step", "train_step", "steps", "num_steps", "iteration")
# The keys of what Keras 3's `get_state_tree()` returns.
_KERAS_WEIGHTS = ("trainable_variables",)
_KERAS_OPTIMIZER = ("optimizer_variables",)
_KERAS_COUNTERS = ("iteration", "iterations")

USUAL = (
    Collection("params", Role.PARAMS, ("nnx.Param",), ("model",)),
    Collection("opt_state", Role.OPT_STATE, (), ("optimizer/opt_state",)),
    Collection("step", Role.STEP, (), ("optimizer/step",)),
    Collection("nnx_aux", Role.AUX, (), ("model",)),
    Collection("caches", Role.EPHEMERAL, _CACHES, ("model",)),
)


def starter(spec: Spec, factory: str | None) -> str:
    """Returns the source code of a schema file that declares `spec`."""
    roles = {collection.role.value for collection in spec.collections}
    if spec.migrations:  # The migration that `init` proposes needs `Add` imported too.
        roles.add("Add")
    words = re.split("_+", spec.name)
    return render(
        "starter.py.jinja",
        imports=sorted({"Options", "Schema", *roles}, key=str.lower),
        class_name="".join(map(str.capitalize, words)) + "State",
        factory=factory,
        options=list(_options(spec)),
        collections=spec.collections,
    )


def _options(spec: Spec) -> Iterator[str]:
    """Yields the `Options` arguments that keep the on-disk form of a run that other code wrote."""
    if spec.items:
        pairs = [f"{quote(name)}: {quote(path)}" for name, path in spec.items.items()]
        yield f"items={{{', '.join(pairs)}}}"
    if spec.beside:
        yield f"beside=[{', '.join(map(quote, spec.beside))}]"
    if spec.pure_dicts:
        yield "pure_dicts=True"
    if spec.step_name != "{}":
        yield f"step_name={quote(spec.step_name)}"
    if spec.counts_from != 1:
        yield f"counts_from={spec.counts_from}"
    if spec.items and spec.with_role(Role.FROZEN):  # They are Frozen since the old code lacks them.
        yield 'ignore=["frozen-in-item"]'
    if spec.migrations:
        yield f"version={spec.version}"
        yield f"migrations={{{spec.version}: {list(spec.migrations[spec.version])}}}"


def fit(state: UnroutedState) -> list[Collection]:
    """Returns collections that together claim every leaf of `state` that can be saved."""
    leaves = [leaf for leaf in state.leaves if leaf.dtype != dtypes.OPAQUE]
    # Early-stopping state and raw PRNG keys belong to one run, so a warm start skips them.
    per_run = [*state.early_stoppings, *(leaf.path for leaf in leaves if _is_raw_key(leaf))]
    apart = [*per_run, *state.averages]
    rest = [leaf for leaf in leaves if not leaf.setting and not _is_under(leaf.path, apart)]
    collections = _fit_state(state, rest)
    if state.averages:  # As an Aux, so that a warm start loads it with the weights.
        collections.append(_declare("averages", Role.AUX, (), state.averages))
    if per_run:
        collections.append(replace(_declare("per_run", Role.AUX, (), per_run), warm_start=False))
    if any(leaf.setting for leaf in leaves):
        patterns = _setting_patterns(leaves, collections)
        collections.append(_declare("settings", Role.EPHEMERAL, (), patterns))
    return collections


def _is_raw_key(leaf: Leaf) -> bool:
    return leaf.is_raw_key and leaf.type == ARRAY and not leaf.is_random


def _setting_patterns(leaves: Sequence[Leaf], collections: Sequence[Collection]) -> list[Path]:
    """Returns path patterns that match the settings, such as dropout rates, and no other leaf.

    `model/layers/0/p` and `model/layers/1/p` give `model/layers/*/p`, unless that would also match
    a leaf that is no setting.
    """
    prefixes: list[Path] = []
    for collection in collections:
        prefixes += collection.prefixes
    paths_by_pattern = defaultdict(list)
    for leaf in leaves:
        if leaf.setting:
            paths_by_pattern[_without_indices(leaf.path, prefixes)].append(leaf.path)

    others = [leaf.path for leaf in leaves if not leaf.setting]
    patterns = []
    for pattern, paths in paths_by_pattern.items():
        if len(paths) > 1 and not any(covers(pattern, other) for other in others):
            patterns.append(pattern)
        else:
            patterns += paths
    return patterns


def _without_indices(path: Path, prefixes: Sequence[Path]) -> Path:
    """Returns `path` with `*` in place of each index that follows its longest matching prefix.

    The prefix stays as it is, so that the pattern is narrower than the selector with that prefix.
    """
    start = max((len(prefix) for prefix in prefixes if starts_with(path, prefix)), default=0)
    pattern = list(path)
    for position in range(start, len(path)):
        if is_index(path[position]):
            pattern[position] = "*"
    return tuple(pattern)


def _fit_state(state: UnroutedState, leaves: Sequence[Leaf]) -> list[Collection]:
    """Returns collections for the weights, optimizers, step, other state and caches in `leaves`."""
    optimizers = _find_optimizers(state, leaves)
    # What holds an optimizer is taken for a nested TrainState, as in a PPO loop's carry tuple.
    train_states = [optimizer[:-1] for optimizer in optimizers if len(optimizer) > 1]
    step = _find_step(state, leaves, optimizers)
    # An nnx.Optimizer whose counter is the Step has the rest of its state under `opt_state`.
    nnx_step = step if step in _nnx_counters(leaves) else None
    optimizers = [(*x, "opt_state") if (*x, "step") == nnx_step else x for x in optimizers]
    taken = list(optimizers)
    if step:
        taken.append(step)
    rest = [leaf for leaf in leaves if not _is_under(leaf.path, taken)]

    # A root is a top-level field, such as `model`. A state with no optimizer, step or `model`
    # is the model itself, and has the single root `()`.
    has_roots = bool(taken) or any(leaf.path[:1] in (MODEL, _KERAS_WEIGHTS) for leaf in rest)
    by_root: dict[Path, list[Leaf]] = defaultdict(list)
    for leaf in rest:
        root = _root_of(leaf.path, train_states) if has_roots else ()
        by_root[root].append(leaf)

    weight_roots = {MODEL, ("params",), _KERAS_WEIGHTS, ()}
    weight_roots |= {(*prefix, "params") for prefix in train_states}
    weight_roots |= {_root_of(x, train_states) for x in _optimized(leaves, optimizers, rest)}
    modules = {}  # The roots that hold Variables.
    plain_weights = []
    for root, members in by_root.items():
        if any(leaf.type != ARRAY for leaf in members):
            modules[root] = members
        elif root in weight_roots:
            plain_weights.append(root)
    others = [root for root in by_root if root not in plain_weights]
    for root in list(plain_weights):
        counters = _counters(by_root[root], leaves, optimizers, root)
        others += counters
        if len(counters) == len(by_root[root]):
            plain_weights.remove(root)

    collections = _module_weights(state, modules)
    if plain_weights:
        name = "weights" if collections else "params"
        collections.append(_declare(name, Role.PARAMS, (), plain_weights))
    if optimizers:
        collections.append(_declare("opt_state", Role.OPT_STATE, (), optimizers))
    if step:
        collections.append(_declare("step", Role.STEP, (), [step]))
    if others:
        name = "nnx_aux" if modules else "aux"
        collections.append(_declare(name, Role.AUX, (), others))
    if modules:
        collections.append(_declare("caches", Role.EPHEMERAL, _CACHES, modules))
    return collections


def _counters(
    members: Sequence[Leaf], leaves: Sequence[Leaf], optimizers: Sequence[Path], root: Path
) -> list[Path]:
    """Returns the paths of the untrained scalars among weights, such as a float `update_count`."""
    if root and not optimizers:  # With no optimizer to consult, trust the name of the root.
        return []
    trained = _optimized(leaves, optimizers, members)
    if root and not trained:  # Likewise if none has moments. The root `()` has no name to trust.
        return []
    return [leaf.path for leaf in members if not leaf.shape and leaf.path not in trained]


def _declare(name: str, role: Role, types: Sequence[str], under: Iterable[Path]) -> Collection:
    return Collection(name, role, tuple(types), tuple(format_path(path) for path in under if path))


def _is_under(path: Path, prefixes: Sequence[Path]) -> bool:
    return any(starts_with(path, prefix) for prefix in prefixes)


def _nnx_counters(leaves: Sequence[Leaf]) -> list[Path]:
    """Returns the path of each nnx.Optimizer's step counter.

    The counter is the optimizer's only leaf whose type is exactly OptState, so it identifies one.
    """
    counters = []
    for leaf in leaves:
        if (
            leaf.type == "nnx.OptState"
            and leaf.path[-1] == "step"
            and dtypes.is_integer(leaf.dtype)
        ):
            counters.append(leaf.path)
    return counters


def is_keras_counter(path: Path) -> bool:
    """Returns whether `path` is where a Keras optimizer counts its updates."""
    return path[-1] in _KERAS_COUNTERS and starts_with(path, _KERAS_OPTIMIZER)


def _find_optimizers(state: UnroutedState, leaves: Sequence[Leaf]) -> list[Path]:
    """Returns the path of each optimizer's state, whether of NNX, Optax or Keras."""
    optimizers = [counter[:-1] for counter in _nnx_counters(leaves)]
    for inner in state.optax_states:
        path = _whole_optimizer(inner, state.optax_states, leaves)
        has_leaves = any(starts_with(leaf.path, path) for leaf in leaves)
        if has_leaves and path not in optimizers:
            optimizers.append(path)
    if not optimizers and any(starts_with(leaf.path, _KERAS_OPTIMIZER) for leaf in leaves):
        optimizers.append(_KERAS_OPTIMIZER)
    return optimizers


def _whole_optimizer(path: Path, optax_states: Sequence[Path], leaves: Sequence[Leaf]) -> Path:
    """Goes up from a state of Optax to the `optax.chain` or `named_chain` that holds it."""
    if "opt_state" in path:  # A chain may also hold states that Optax does not define.
        path = path[: path.index("opt_state") + 1]
    while len(path) > 1:
        siblings = [leaf for leaf in leaves if starts_with(leaf.path, path[:-1])]
        holds_only_states = all(_is_under(leaf.path, optax_states) for leaf in siblings)
        if not (is_index(path[-1]) or holds_only_states):
            break
        path = path[:-1]
    return path


def _root_of(path: Path, train_states: Sequence[Path]) -> Path:
    """Returns the path of the field, of the state or of a nested TrainState, that holds `path`."""
    for prefix in train_states:
        if starts_with(path, prefix):
            return path[: len(prefix) + 1]
    return path[:1]


def _find_step(
    state: UnroutedState, leaves: Sequence[Leaf], optimizers: Sequence[Path]
) -> Path | None:
    """Returns the path of the leaf that most likely counts the steps, or None.

    A counter outside the optimizer comes first, since an optimizer may skip or gather updates, and
    is sometimes started afresh.
    """
    integers = [leaf for leaf in leaves if dtypes.is_integer(leaf.dtype)]
    outside = [leaf for leaf in integers if not _is_under(leaf.path, optimizers)]
    for parent in [(), *(optimizer[:-1] for optimizer in optimizers)]:
        paths = {leaf.path for leaf in outside if leaf.path[:-1] == parent}
        for name in _STEP_NAMES:
            if (*parent, name) in paths:
                return (*parent, name)
    counters = _nnx_counters(leaves)
    if counters:
        return counters[0]
    fields = [x.path for x in outside if len(x.path) == 1 and x.shape == () and x.type == ARRAY]
    if len(fields) == 1 and state.optax_states:
        return fields[0]
    for leaf in integers:
        if leaf.path[-1] == "count" and _is_under(leaf.path, optimizers):
            return leaf.path
        if is_keras_counter(leaf.path):
            return leaf.path
    return None


def _optimized(
    leaves: Sequence[Leaf], optimizers: Sequence[Path], candidates: Sequence[Leaf]
) -> set[Path]:
    """Returns the paths of those `candidates` that an optimizer has moments for."""
    moments = []
    for leaf in leaves:
        if _is_under(leaf.path, optimizers) and not dtypes.is_integer(leaf.dtype):
            moments.append(leaf)
    owners: set[Path] = set()
    for tree in mirror(moments, candidates):
        for moment in tree.moments:
            owners.update(tree.owners(moment))
    return owners


def _module_weights(
    state: UnroutedState, modules: Mapping[Path, Sequence[Leaf]]
) -> list[Collection]:
    """Returns the collections for the weights of NNX modules.

    They are all Params, unless only adapters are trained. Then the rest of the adapters' module is
    a Frozen base. With `wrt=nnx.LoRAParam`, that type is Params and other `nnx.Param`s are Frozen.
    """
    roots = []
    trained_types = set()
    untrained_types = set()
    for root, leaves in modules.items():
        weights = [leaf for leaf in leaves if is_a(state.ancestry, leaf.type, "nnx.Param")]
        if weights:
            roots.append(root)
        for leaf in weights:
            if leaf.path in state.untrained:
                untrained_types.add(leaf.type)
            else:
                trained_types.add(leaf.type)
    if not roots:
        return []

    adapted = [root for root in roots if root == MODEL or len(roots) == 1]
    trains_some = bool(trained_types and untrained_types)
    types_tell_which = trained_types.isdisjoint({"nnx.Param", *untrained_types})
    if not (adapted and trains_some and types_tell_which):
        return [_declare("params", Role.PARAMS, ["nnx.Param"], roots)]
    collections = [
        _declare("params", Role.PARAMS, sorted(trained_types), adapted),
        _declare("base", Role.FROZEN, ["nnx.Param"], adapted),
    ]
    others = [root for root in roots if root not in adapted]
    if others:
        collections.append(_declare("other_params", Role.PARAMS, ["nnx.Param"], others))
    return collections


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that supplies generated modules whose schemas do not exist yet.

    Each is compiled from the `USUAL` collections, and nothing is written into the project.

    Attributes:
        names: the names of the schemas whose modules were imported through this hook.
    """

    def __init__(self, project: Project) -> None:
        self.names: list[str] = []
        self._project = project
        self._modules: list[str] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Activates the hook for a `with` block, and afterwards unloads what it supplied."""
        sys.meta_path.append(self)  # Last, so that it is asked only for what is missing.
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for module in self._modules:
                sys.modules.pop(module, None)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Claims the generated package, and any module in that package that has no schema."""
        name = fullname.rpartition(".")[2]
        generated = self._project.generated
        folders = [pathlib.Path(folder).resolve() for folder in path or sys.path]
        if name == generated.name and generated.parent in folders:
            package = ModuleSpec(fullname, self, is_package=True)
            package.submodule_search_locations = [str(generated)]
            return package
        has_schema = (self._project.schemas / f"{name}.py").exists()
        if path and generated in folders and not has_schema and not name.startswith("_"):
            return ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        """Fills a claimed module with generated code. The package itself stays empty."""
        self._modules.append(module.__name__)
        if hasattr(module, "__path__"):
            return
        name = module.__name__.rpartition(".")[2]
        self.names.append(name)
        exec(_usual_module(name), vars(module))


def _usual_module(name: str) -> str:
    """Returns the generated source code for a schema called `name` with the `USUAL` collections."""
    return build(Spec(name, USUAL), None)[1]


def build(spec: Spec, factory: str | None) -> tuple[Spec, str]:
    """Loads and compiles the starter schema of `spec` in a scratch folder, as `build` would.

    It returns the schema as it was loaded, and the source code of its generated module.
    """
    with tempfile.TemporaryDirectory() as folder:
        scratch = configure(pathlib.Path(folder).resolve(), None)
        file = scratch.schemas / f"{spec.name}.py"
        FileChange(file, None, starter(spec, factory)).apply()
        with scratch.importable():
            schema = load_schema(scratch, file)
            return schema.spec, emit(schema, header="")
