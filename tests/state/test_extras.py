"""JSON values and iterators, committed with the step."""

import collections
import enum

import grain
import numpy as np
import orbax.checkpoint as ocp
import pytest

import schemagen
from schemagen.state.extras import ExtrasRestore
from schemagen.state.tagged import StoredExtra
from tests.support.states import files, make_state, other_seed, trained


class Cursor:
    def __init__(self):
        self.position = 0

    def __next__(self):
        self.position += 1
        return self.position

    def get_state(self):
        return {"position": self.position}

    def set_state(self, state):
        self.position = state["position"]


def dataset():
    return iter(grain.MapDataset.range(99).shuffle(seed=1).to_iter_dataset())


def loader():
    sampler = grain.samplers.IndexSampler(99, grain.sharding.NoSharding(), shuffle=True, seed=1)
    return iter(
        grain.DataLoader(data_source=grain.sources.RangeDataSource(0, 99, 1), sampler=sampler)
    )


@pytest.mark.parametrize("make", [Cursor, dataset, loader])
def test_an_iterator_gives_the_same_next_batch(module, tmp_path, make):
    data = make()
    next(data), next(data)
    with module.open_manager(tmp_path, other_seed) as manager:
        manager.save(trained(), extras={"data": data})
        expected = [next(data) for _ in range(3)]  # While the save is in flight.
        resumed = manager.restore(extras={"data": make()}).extras["data"]
    assert [next(resumed) for _ in range(3)] == expected


def test_values_come_back_as_they_were_when_saved(module, tmp_path):
    value = {"best": [1.5, None, True, 2**70, float("inf")], "name": 'é"\n'}
    with module.open_manager(tmp_path, other_seed) as manager:
        assert manager.restore_or_init(extras={"log": {}}).extras == {"log": {}}
        manager.save(trained(), extras={"log": (live := dict(value))})
        live.clear()
        assert manager.restore(extras={"log": {}, "new": 1}).extras == {"log": value, "new": 1}


@pytest.mark.parametrize("value", [(1, 2), {1: 2}, np.arange(2), np.float32(0.5), {"a": [b"x"]}])
def test_what_json_lacks_keeps_its_type(module, tmp_path, value):
    module.save(tmp_path, trained(), extras={"x": value})
    assert repr(module.restore(tmp_path, other_seed).extras["x"]) == repr(value)


@pytest.mark.parametrize("value", [iter([]), {"a": [object()]}, np.array(["text"])])
def test_what_only_a_pickle_could_hold_is_refused(module, tmp_path, value):
    with pytest.raises(schemagen.UsageError, match=r"extras\['x'\]"):
        module.save(tmp_path, trained(), extras={"x": value})
    assert files(tmp_path) == {}


def test_a_position_is_not_lost_in_silence(module, tmp_path):
    module.save(tmp_path, trained(), extras={"data": Cursor()})
    with module.open_manager(tmp_path, other_seed) as manager:
        with pytest.raises(schemagen.MismatchError, match="would leave these extras behind: data"):
            manager.restore_or_init()
        assert module.restore(tmp_path, other_seed).extras == {"data": {"position": 0}}
    with pytest.raises(schemagen.MismatchError, match="did you mean 'data'"):
        module.restore(tmp_path, other_seed, extras={"date": Cursor()})


def test_a_failed_restore_leaves_the_iterator_alone(module, tmp_path):
    saved, given = Cursor(), Cursor()
    next(saved)
    module.save(tmp_path, trained(), extras={"data": saved})
    with pytest.raises(schemagen.MismatchError):
        module.restore(tmp_path, make_state(width=4), extras={"data": given})
    assert given.position == 0


def test_grains_own_handler_reads_ours_and_we_read_its(module, tmp_path):
    data = dataset()
    next(data)
    module.save(tmp_path, trained(), extras={"data": data})
    with ocp.CheckpointManager(tmp_path) as plain:
        plain.restore(
            3, args=ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(theirs := dataset()))
        )
        assert next(theirs) == next(data)
        state = ocp.args.PyTreeSave(module.to_checkpoint(trained()))
        plain.save(
            4, args=ocp.args.Composite(state=state, data=grain.checkpoint.CheckpointSave(data))
        )
    assert next(
        module.restore(tmp_path, other_seed, extras={"data": dataset()}).extras["data"]
    ) == next(data)


def test_an_elastic_iterator_with_a_state_for_each_host_needs_as_many_hosts():
    files = grain.MapDataset.range(4).map(lambda n: grain.MapDataset.range(9).to_iter_dataset())
    dataset = grain.experimental.InterleaveIterDataset(files, cycle_length=2)
    data = grain.experimental.ElasticIterator(dataset, 2, grain.sharding.NoSharding())
    stored = {"data": StoredExtra("iterator", [data.get_state()] * 2, True)}
    with pytest.raises(schemagen.MismatchError, match="saved by 2 hosts"):
        ExtrasRestore(stored, {"data": data}, None)


class HalfWay(Cursor):
    """Moves, and only then finds that it cannot."""

    def set_state(self, state):
        super().set_state(state)
        if self.position > 0:
            raise ValueError("past the end")


class Immovable(Cursor):
    def set_state(self, state):
        raise ValueError("no")


class Unstarted(Cursor):
    def get_state(self):
        raise RuntimeError("not started")


def advanced(iterator, steps):
    for _ in range(steps):
        next(iterator)
    return iterator


def positions(**given):
    return {
        name: StoredExtra("iterator", [{"dict": [["position", at]]}], True)
        for name, at in given.items()
    }


@pytest.mark.parametrize("refusing", [HalfWay, Immovable])
def test_if_the_second_of_three_iterators_refuses_none_has_moved(module, tmp_path, refusing):
    saved = {"a": advanced(dataset(), 5), "b": advanced(Cursor(), 6), "c": advanced(Cursor(), 7)}
    module.save(tmp_path, trained(), extras=saved)
    given = {"a": advanced(dataset(), 1), "b": refusing(), "c": advanced(Cursor(), 2)}
    with pytest.raises(schemagen.MismatchError, match="'b' refused"):
        module.restore(tmp_path, other_seed, extras=given)
    assert next(given["a"]) == next(advanced(dataset(), 1))
    assert (given["b"].position, given["c"].position) == (0, 2)


def test_undo_puts_back_what_apply_has_moved():
    data = advanced(Cursor(), 2)
    resumption = ExtrasRestore(positions(data=9), {"data": data}, None)
    resumption.undo()
    resumption.apply()
    assert data.position == 9
    resumption.undo()
    assert data.position == 2


def test_an_iterator_without_a_state_yet_resumes_but_cannot_be_put_back():
    data = Unstarted()
    resumption = ExtrasRestore(positions(data=9), {"data": data}, None)
    resumption.apply()
    assert data.position == 9
    with pytest.warns(schemagen.SchemagenWarning, match=r"could not be put back.*\n  data"):
        resumption.undo()


class Phase(enum.IntEnum):
    WARM = 1


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter(a=2),
        {"a": collections.defaultdict(int, b=1)},
        collections.OrderedDict(b=1, a=2),
        collections.deque([1], 5),
        bytearray(b"x"),
    ],
)
def test_a_class_of_the_standard_library_comes_back(module, tmp_path, value):
    module.save(tmp_path, trained(), extras={"x": value})
    assert repr(module.restore(tmp_path, other_seed).extras["x"]) == repr(value)


@pytest.mark.parametrize("value", [[Phase.WARM], collections.defaultdict(lambda: 1)])
def test_a_class_that_would_be_lost_is_refused(module, tmp_path, value):
    with pytest.raises(schemagen.UsageError, match="cannot be stored"):
        module.save(tmp_path, trained(), extras={"x": value})


def test_a_numpy_float_is_a_plain_value(module, tmp_path):
    module.save(tmp_path, trained(), extras={"best": np.float64(0.5)})
    assert module.restore(tmp_path, other_seed).extras == {"best": 0.5}
