"""A seeded walk over all that can happen to a run, beside a model of what the docs promise."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest

import schemagen
from schemagen import Add, Best, Drop
from tests.support.damage import flip_largest_chunk
from tests.support.history import LEAVES, UNTRAINED, assert_holds, job, state
from tests.support.project import run

MOVES = {"train": 8, "restart": 4, "look": 1, "roll_back": 1, "damage": 1}


@dataclass
class Step:
    seeds: dict
    loss: int
    edits: frozenset  # The leaves whose reset it descends from.
    is_pinned: bool = False  # It was kept as a milestone.


@dataclass
class Walk:
    folder: object
    random: random.Random
    steps: dict = field(default_factory=dict)  # Those that must be there.
    seeds: dict = field(default_factory=lambda: dict(UNTRAINED))
    number: int = 0
    applied: frozenset = frozenset()
    script_edits: tuple = ()
    frozen: tuple = ()
    options: dict = field(default_factory=dict)
    manager: object = None

    def restart(self, damaged=None):
        if self.manager is not None:
            self.manager.close()
        pick = self.random.choice
        self.frozen = tuple(self.random.sample(LEAVES, pick([0, 1, 2])))
        self.options = {
            "keep": pick([1, 2]),
            "keep_every": pick([None, None, 5]),
            "keep_best": pick([None, Best("loss")]),
        }
        # A leaf that an edit drops is not read, so its damage would not set the step aside.
        editable = [name for name in self.trained() if name != damaged]
        self.script_edits = pick([(), (), (pick(editable),)]) if editable else ()
        self.manager = job(*self.frozen).open_manager(self.folder, state, **self.options)
        restored = self.manager.restore_or_init(edits=self.edits(self.script_edits))
        self.go_on_from(max(self.steps, default=0), restored)

    def trained(self):
        return [name for name in LEAVES if name not in self.frozen]

    def edits(self, names):
        return [edit(name) for name in names for edit in (Drop, Add)]

    def go_on_from(self, number, restored):
        step = self.steps.get(number, Step(UNTRAINED, 0, frozenset()))
        reset = {name: UNTRAINED[name] for name in self.script_edits if name not in step.edits}
        self.number, self.seeds = number, step.seeds | reset
        self.applied = step.edits | set(self.script_edits)
        assert restored.step == number
        assert_holds(restored.state, **self.seeds)

    def train(self):
        self.number += 1
        for name in self.trained():
            self.seeds = self.seeds | {name: self.random.randrange(1000, 10**6)}
        loss = self.random.randrange(10**6)
        self.steps[self.number] = Step(self.seeds, loss, self.applied)
        options = {"step": self.number, "metrics": {"loss": loss}}
        if self.random.random() < 0.25:
            job(*self.frozen).save(self.folder, state(**self.seeds), **options)
            return
        self.manager.save(state(**self.seeds), **options)
        self.manager.wait()
        self.retain()

    def retain(self):
        """The least that stays: the latest, the best, and every milestone that ever was one."""
        stay = set(sorted(self.steps)[-self.options["keep"] :])
        if self.options["keep_best"]:
            stay.add(min(self.steps, key=lambda number: self.steps[number].loss))
        for number, step in self.steps.items():
            step.is_pinned |= bool(self.options["keep_every"]) and number % 5 == 0
        self.steps = {n: step for n, step in self.steps.items() if n in stay or step.is_pinned}
        # A step that outlives its promise may be a better one, so the best is of those on disk.
        listed = {info.step: info.metrics["loss"] for info in schemagen.steps(self.folder)}
        if self.options["keep_best"] and min(listed, key=listed.get) not in self.steps:
            self.steps = {n: s for n, s in self.steps.items() if s.is_pinned or n >= self.number}

    def look(self):
        if self.steps:
            number = self.random.choice(list(self.steps))
            name = self.random.choice(self.trained())
            restored = self.manager.restore(step=number, edits=self.edits([name]))
            assert_holds(restored.state, **self.steps[number].seeds | {name: UNTRAINED[name]})

    def roll_back(self):
        if not self.steps:
            return
        number = self.random.choice(list(self.steps))
        self.steps = {n: step for n, step in self.steps.items() if n <= number}
        for step in self.steps.values():  # The options that pinned it may have been rolled back.
            step.is_pinned = False
        if self.random.random() < 0.5:
            self.go_on_from(number, self.manager.rollback(number))
            return
        assert run("rollback", self.folder, number).code == 0
        self.restart()

    def damage(self):
        """Of a new step, which the next start sets aside."""
        if self.steps:
            job(*self.frozen).save(self.folder, state(**self.seeds), step=self.number + 1)
            chunk = flip_largest_chunk(self.folder / str(self.number + 1))
            self.restart(damaged=chunk.key.decode().partition(".")[0])

    def check(self):
        for number, step in self.steps.items():
            restored = job(*self.frozen).restore(self.folder, state(), step=number)
            assert_holds(restored.state, **step.seeds)
        for info in schemagen.steps(self.folder):  # Whatever else is there restores too.
            if info.step not in self.steps:
                assert np.any(job().restore(self.folder, state(), step=info.step).state["a"])


@pytest.mark.filterwarnings("ignore::schemagen.SchemagenWarning")
@pytest.mark.parametrize("seed", range(6))
def test_every_kept_step_restores_exactly(tmp_path, seed):
    walk, moves = Walk(tmp_path, random.Random(seed)), []
    walk.restart()
    try:
        for _ in range(40):
            moves += walk.random.choices(list(MOVES), list(MOVES.values()))
            getattr(walk, moves[-1])()
            walk.check()
    except Exception as error:
        error.add_note(f"After {moves}")
        raise
    finally:
        walk.manager.close()
    assert run("verify", tmp_path).code == 0
