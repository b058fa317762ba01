"""Extras that have `state_dict` and `load_state_dict`."""

import functools
import itertools
import json

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from datasets.distributed import split_dataset_by_node

import schemagen
from schemagen.state import tagged
from schemagen.state.extras import ExtrasRestore, capture, combine
from schemagen.state.tagged import StoredExtra
from tests.support.project import run
from tests.support.states import other_seed, trained


class Loader:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Tensor:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3, dtype=np.uint8)


def resumed(module, folder, saved, fresh):
    module.save(folder, trained(), extras={"data": saved})
    module.restore(folder, other_seed, extras={"data": fresh})
    return fresh


def test_a_state_comes_back_with_its_types(module, tmp_path):
    state = {
        "order": np.arange(6, dtype=np.int16).reshape(2, 3).T,
        "empty": np.zeros((0, 2)),
        "device": jnp.full(2, 1.5, jnp.bfloat16),
        "key": jax.random.key(7),
        "scalars": [np.float64(0.5), np.int8(-3), np.True_, 2**70, float("nan"), None, True],
        3: (b"\x00\xff", {1, 2}, frozenset({(1, "a")})),
        (1, 2): {"tuple": [1], "3": "text"},
    }
    loader = resumed(module, tmp_path, Loader(state | {"tensor": Tensor()}), Loader())
    assert repr(loader.state) == repr(state | {"tensor": np.arange(3, dtype=np.uint8)})
    assert loader.state["order"].flags.writeable


def test_commands_name_the_keys_of_a_state(module, tmp_path):
    for step in (1, 2):
        state = {"long": "x" * 200, "inner": {"position": (step, 0), "numbered": {1: 2}}}
        module.save(tmp_path, trained(), step=step, extras={"data": Loader(state)})
    differences = run("diff", tmp_path / "1", tmp_path / "2").out
    assert differences == "extra data/inner/position/tuple: [1, 0] in A, [2, 0] in B\n"
    shown = json.loads(run("show", tmp_path, "--format", "json").out)["extra_values"]["data"]
    assert shown["inner"] == {"position": {"tuple": [2, 0]}, "numbered": {"dict": [[1, 2]]}}


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"x": object()}, r"\['x'\] is a object.*nothing is pickled"),
        (lambda: np.array([None]), "not of numbers"),
        (lambda: np.zeros(2**24 + 1, np.uint8), "limit of 16 MiB"),
        (cyclic, "nested more than"),
    ],
)
def test_what_cannot_be_stored_is_refused(make, message):
    with pytest.raises(schemagen.UsageError, match=message):
        capture({"data": Loader(make())})


@pytest.mark.parametrize(
    "node",
    [
        {"pickle": "gAQu"},
        {"bytes": "?"},
        {"set": [[1]]},
        {"dict": [[{"tuple": [{"dict": []}]}, 1]]},
        {"dict": [[1]]},
        {"numpy": {"dtype": "object", "shape": [1], "data": "AAAAAAAAAAA="}},
        {"numpy": {"dtype": "uint8", "shape": [2**40], "data": "AA=="}},
        {"numpy": {"dtype": "uint8", "shape": [-1, -1], "data": "AA=="}},
        {"scalar": {"dtype": "uint8", "shape": [1], "data": "AA=="}},
        functools.reduce(lambda inner, _: [inner], range(5000), []),
    ],
)
def test_a_malformed_state_is_refused(node):
    with pytest.raises(ValueError):
        tagged.decode(node)


def test_each_host_has_its_own_position():
    stored = combine([capture({"data": Loader((host,))}) for host in range(2)])
    assert stored["data"] == StoredExtra("loader", [{"tuple": [0]}, {"tuple": [1]}], per_host=True)
    with pytest.raises(schemagen.MismatchError, match="saved by 2 hosts"):
        ExtrasRestore(stored, {"data": Loader()}, None)


def test_a_failed_restore_moves_no_loader(module, tmp_path):
    class Refusing(Loader):
        def load_state_dict(self, state):
            raise ValueError("no")

    module.save(tmp_path, trained(), extras={"a": Loader((5,)), "b": Loader((5,))})
    extras = {"a": Loader((0,)), "b": Refusing(np.zeros(2))}
    with pytest.raises(schemagen.MismatchError, match="'b' refused"):
        module.restore(tmp_path, other_seed, extras=extras)
    assert extras["a"].state == (0,)


def examples(shards):
    for shard in shards:
        for index in range(25):
            yield {"x": 25 * shard + index}


def generated():
    return datasets.IterableDataset.from_generator(examples, gen_kwargs={"shards": [0, 1, 2, 3]})


def from_dict():
    return datasets.Dataset.from_dict({"x": range(100)}).to_iterable_dataset(num_shards=4)


def sharded_and_mapped():
    share = split_dataset_by_node(from_dict(), rank=1, world_size=2)
    return share.map(lambda example: {"x": -example["x"]})


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("make", [generated, from_dict, sharded_and_mapped])
def test_an_iterable_dataset_gives_the_same_next_examples(module, tmp_path, make):
    data = make()
    seen = list(itertools.islice(data, 30))
    assert seen + list(resumed(module, tmp_path, data, make())) == list(make())


def test_a_shuffle_buffer_loses_what_it_held(module, tmp_path):
    def make():
        return generated().shuffle(seed=0, buffer_size=10)

    data = make()
    seen = list(itertools.islice(data, 30))
    seen += resumed(module, tmp_path, data, make())
    distinct = {example["x"] for example in seen}
    assert 90 <= len(distinct) < 100


def test_a_loader_that_is_not_read_between_two_restarts(module, tmp_path):
    seen = []
    for last in (9, 10, 20):
        data = from_dict()
        with module.open_manager(tmp_path, trained()) as manager:
            state = manager.restore_or_init(extras={"data": data}).state
            batches = iter(data)
            for step in manager.until(last):
                if step % 4 == 0:
                    seen.append(next(batches)["x"])
                manager.save(state, extras={"data": data})
    assert seen == [0, 1, 2, 3, 4]
