"""A seeded walk over all that can happen to a run, beside a model of what the docs promise."""

import functools
import random
import shutil
import signal
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest

import schemagen
from schemagen import Add, Best, Drop, Resize, hosts
from tests.support import history, plain_orbax
from tests.support.damage import flip_largest_chunk
from tests.support.history import UNTRAINED, crashing
from tests.support.project import run

MOVES = {
    "train": 12,
    "restart": 5,
    "save_by_function": 2,
    "roll_back": 2,
    "evaluate": 2,
    "meet_a_rival": 2,
    "damage": 1,
    "prune": 1,
    "copy": 1,
    "average": 3,
    "overlap_a_predecessor": 2,
    "let_the_old_code_save": 2,
    "score": 3,
    "mirror": 3,
    "copy_the_folder": 1,
    "delete_the_newest": 1,
    "move_the_run_away": 1,
    "fail_an_extra": 2,
}
EDITABLE = ("a", "b")  # They are frozen and reset, and `c` grows.
SCORE = Best("score", mode="max")  # Only an evaluator knows it.
job = functools.partial(history.job, has_optimizer=True)


def values(seed, size=512):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def initial(size):
    seeds = UNTRAINED | {"mu": 104}
    return {name: values(seed, size if name == "c" else 512) for name, seed in seeds.items()}


def resets(names):
    return [edit(name) for name in names for edit in (Drop, Add)]


def assert_equal(actual, expected):
    assert [name for name in expected if not np.array_equal(actual[name], expected[name])] == []


def from_a_shell(action):
    hosts.main.on_host_0(lambda: action() and None)


@dataclass
class Step:
    number: int
    state: dict
    applied: frozenset = frozenset()  # The leaves whose reset it descends from.
    frozen: tuple = ()
    loss: int = 0
    is_pinned: bool = False  # It was kept as a milestone.
    may_be_thinned: bool = False

    @property
    def weights(self):
        return {name: self.state[name] for name in UNTRAINED}

    @property
    def promised(self):
        return self.weights if self.may_be_thinned else self.state

    def target(self):
        return initial(len(self.state["c"]))


@dataclass
class Walk:
    root: Path
    random: random.Random
    mesh: object = None  # With one, the run has a local tier.
    steps: dict = field(default_factory=dict)  # Those that must be in the run's folder.
    local_steps: dict = field(default_factory=dict)  # By the set of disks: one that may be resumed.
    disks: int = 0
    now: Step = field(default_factory=lambda: Step(0, initial(512)))
    size: int = 512
    script: tuple = ()  # The leaves that its edits reset.
    frozen: tuple = ()
    options: dict = field(default_factory=dict)
    manager: object = None
    outputs: int = 0
    last_scored: int = 0
    # Its own generator leaves each seed the moves for which that seed was chosen.
    thinning: object = field(default_factory=lambda: random.Random(1))

    @property
    def folder(self):
        return self.root / "run"

    def go(self, count):
        moves = []
        self.restart()
        try:
            for _ in range(count):
                moves += self.random.choices(list(MOVES), list(MOVES.values()))
                getattr(self, moves[-1])()
                self.check()
        except Exception as error:
            error.add_note(f"After {moves}")
            raise
        finally:
            self.crash()
        verdict = hosts.main.on_host_0(lambda: tuple(run("verify", self.folder)))
        is_all_ours = all(info.is_ours for info in self.listed())
        assert verdict[0] == (0 if is_all_ours else 3), verdict  # Orbax's have no checksums.

    def crash(self):
        with crashing(self.manager):
            pass

    def open(self, **options):
        target = initial(self.size)
        return job(*self.frozen).open_manager(
            self.folder, lambda: dict(target), signals=["SIGUSR1"], **options
        )

    def edits(self):
        return [Resize("c")] * (self.size > 512) + resets(self.script)

    def restart(self, damaged=None, latest=None):
        if self.manager is not None:
            self.crash()
        pick = self.random.choice
        self.frozen = tuple(sorted(self.random.sample(EDITABLE, pick([0, 0, 1, 2]))))
        self.size += pick([0, 0, 0, 64])
        script = dict.fromkeys([*self.script * pick([0, 1, 1]), *pick(["", "", "a", "b"])])
        # A leaf that an edit drops is not read, so its damage would not set the step aside.
        self.script = tuple(name for name in script if name not in (*self.frozen, damaged))
        self.options = {
            "keep": pick([1, 2]),
            "keep_every": pick([None, None, 5]),
            "keep_best": pick([[], [Best("loss")], [Best("loss"), SCORE]]),
            "thin": self.thinning.random() < 0.5,
        }
        tiers = {}
        if self.mesh is not None:
            self.disks = pick([0, 0, 1])
            local = self.root / f"disks{self.disks}/host{hosts.main.service.host}"
            tiers = {"mesh": self.mesh, "every": 3, "local_directory": local}
        self.manager = self.open(**self.options, **tiers)
        if latest is None:
            latest = self.steps[max(self.steps)] if self.steps else Step(0, initial(self.size))
        restored = self.manager.restore_or_init(edits=self.edits())
        self.go_on_from(self.local_steps.get(self.disks, latest), restored)

    def go_on_from(self, step, restored):
        fresh = initial(self.size)
        state = step.state | {name: fresh[name] for name in self.script if name not in step.applied}
        state["c"] = np.concatenate([state["c"], fresh["c"][len(state["c"]) :]])
        self.now = Step(step.number, state, step.applied | set(self.script), self.frozen)
        assert restored.number == step.number
        assert_equal(restored.state, state)

    def advance(self):
        state = dict(self.now.state)
        for name in state:
            if name not in self.frozen:
                state[name] = values(self.random.randrange(10**6), len(state[name]))
        loss = self.random.randrange(10**6)
        self.now = replace(self.now, number=self.now.number + 1, state=state, loss=loss)
        return {"step": self.now.number, "metrics": {"loss": loss}}

    def train(self):
        options = self.advance()
        assert self.manager.save(self.now.state, **options)
        self.manager.wait()
        if not hosts.main.on_host_0((self.folder / str(self.now.number)).exists):
            self.local_steps[self.disks] = replace(self.now)
            return
        self.note_durable()
        self.retain(self.options["keep"])

    def note_durable(self):
        self.steps[self.now.number] = replace(self.now)
        self.local_steps.clear()

    def save_by_function(self):
        options = self.advance()
        job(*self.frozen).save(self.folder, self.now.state, **options)
        self.note_durable()
        self.restart()

    def retain(self, keep):
        """The least that stays: the latest, the best, and every milestone that ever was one."""
        stay = set(sorted(self.steps)[-keep:])
        listed = {info.step: info.metrics["loss"] for info in self.listed() if info.is_ours}
        if SCORE in self.options["keep_best"]:
            newest = sorted({*listed, *self.steps})[-10:]
            stay |= {number for number in newest if number > self.last_scored}
        if self.options["keep_best"]:
            best = min(self.steps, key=lambda number: self.steps[number].loss)
            # A step that has outlived its promise may be a better one.
            stay |= {best} if self.steps[best].loss <= min(listed.values()) else set()
        for number, step in self.steps.items():
            step.is_pinned |= bool(self.options["keep_every"]) and number % 5 == 0
        self.steps = {n: step for n, step in self.steps.items() if n in stay or step.is_pinned}
        if self.options["thin"]:
            self.allow_thinning(keep)

    def allow_thinning(self, keep):
        for number in sorted(self.steps)[:-keep]:
            self.steps[number].may_be_thinned = True

    def is_thinned(self, step):
        is_thinned = "mu" not in schemagen.load(self.folder, step=step.number)
        assert step.may_be_thinned or not is_thinned
        return is_thinned

    def listed(self):
        return schemagen.steps(self.folder) if self.steps else []

    def any_step(self):
        return self.steps[self.random.choice(list(self.steps))]

    def evaluate(self):
        if not self.steps:
            return
        step, name = self.any_step(), self.random.choice(EDITABLE)
        with job().open_manager(self.folder, step.target()) as evaluator:
            restored = evaluator.restore(
                step=step.number, edits=resets(name), only=list(step.promised)
            )
        assert_equal(restored.state, step.promised | {name: step.target()[name]})

    def meet_a_rival(self):
        """It resumes beside the trainer, which then saves first."""
        with self.open(keep=1) as rival:
            state = rival.restore_or_init(edits=self.edits()).state
            self.train_until_stored()
            with pytest.raises(schemagen.StepError, match="one writer"):
                rival.save(state, step=self.now.number + 100)
                rival.wait()

    def roll_back(self):
        if not self.steps:
            return
        step = self.any_step()
        if self.is_thinned(step):
            with pytest.raises(schemagen.MismatchError, match="is thinned"):
                self.manager.rollback(step.number)
            return
        step.may_be_thinned = False
        self.steps = {n: each for n, each in self.steps.items() if n <= step.number}
        self.last_scored = min(self.last_scored, step.number)
        self.local_steps.clear()
        if self.random.random() < 0.5:
            self.go_on_from(step, self.manager.rollback(step.number))
            return
        assert hosts.main.on_host_0(lambda: run("rollback", self.folder, step.number).code) == 0
        self.restart()

    def damage(self):
        """Of a new step, which the next start sets aside."""
        self.train_until_stored()
        step = self.folder / str(self.now.number + 1)
        job(*self.frozen).save(self.folder, self.now.state, step=self.now.number + 1)
        key = hosts.main.on_host_0(lambda: flip_largest_chunk(step).key.decode())
        self.restart(damaged=key.partition(".")[0])

    def train_until_stored(self):
        self.train()
        while self.now.number not in self.steps:
            self.train()

    def prune(self):
        if self.steps:
            from_a_shell(lambda: schemagen.prune(self.folder, keep=1, set_aside=True, thin=True))
            self.allow_thinning(1)
            latest = max(self.steps)
            self.steps = {n: s for n, s in self.steps.items() if n == latest or s.is_pinned}

    def overlap_a_predecessor(self):
        """It answers its preemption only after the next job has resumed."""
        if self.mesh is not None:  # Two jobs at once cannot share the hosts' own disks.
            return
        self.train()
        predecessor, self.manager = self.manager, None
        signal.raise_signal(signal.SIGUSR1)
        stale = self.now
        self.restart()
        with pytest.raises(schemagen.Preempted), predecessor:
            predecessor.save(
                stale.state, step=stale.number + self.random.choice([1, 3]), metrics={"loss": 10**6}
            )
        self.steps = {n: step for n, step in self.steps.items() if step.is_pinned}  # It has pruned.
        self.train()

    def let_the_old_code_save(self):
        if self.mesh is not None or self.frozen:
            return
        self.train()
        self.advance()
        plain_orbax.save(self.folder, self.now.number, state=job().to_checkpoint(self.now.state))
        self.restart(latest=self.now)
        self.train()
        shutil.rmtree(self.root / "mirror", ignore_errors=True)  # Its step names no branch.

    def score(self):
        """An evaluator, which lags, takes the next checkpoint."""
        waiting = [number for number in self.steps if number > self.last_scored]
        if waiting:
            self.last_scored = min(waiting)
            metrics = {"score": self.random.random()}
            from_a_shell(lambda: schemagen.add_metrics(self.folder, self.last_scored, metrics))

    def mirror(self):
        """It never deletes, so it also has the steps that a rollback has abandoned."""
        if self.steps:
            command = ["cp", "-ru", f"{self.folder}/.", self.root / "mirror"]
            from_a_shell(lambda: subprocess.run(command, check=True))
            self.resume_a_copy(self.root / "mirror")

    def copy_the_folder(self):
        if self.steps:
            self.resume_a_copy(self.folder)

    def resume_a_copy(self, folder):
        step, out = self.steps[max(self.steps)], self.output()
        from_a_shell(lambda: shutil.copytree(folder, out))
        with job().open_manager(out, step.target()) as manager:
            assert_equal(manager.restore_or_init().state, step.state)
            manager.save(step.state, step=step.number + 1)

    def delete_the_newest(self):
        for _ in range(self.random.choice([1, 9])):  # Nine outlast what a lineage remembers.
            self.train_until_stored()
        number = self.now.number
        from_a_shell(lambda: shutil.rmtree(self.folder / str(number)))
        del self.steps[number]
        self.train_until_stored()

    def move_the_run_away(self):
        self.train_until_stored()
        out = self.output()
        from_a_shell(lambda: self.folder.rename(out))
        self.steps.clear()
        self.train_until_stored()

    def fail_an_extra(self):
        self.train_until_stored()
        with pytest.raises(schemagen.UsageError, match="without some extras"):
            options = self.advance()
            self.manager.save(self.now.state, extras={"note": object()}, **options)
        if hosts.main.on_host_0((self.folder / str(self.now.number)).exists):
            self.steps[self.now.number] = self.now  # It counts among the latest.
            sound = self.steps[self.now.number - 1]
            self.retain(self.options["keep"])
            self.steps = {n: x for n, x in self.steps.items() if n < sound.number} | {
                sound.number: sound
            }
        self.restart()

    def output(self):
        self.outputs += 1
        return self.root / f"out{self.outputs}"

    def copy(self):
        if self.steps:
            step, out = self.any_step(), self.output()
            from_a_shell(lambda: schemagen.copy(self.folder, out, step=step.number))
            assert_equal(
                job().restore(out, step.target(), only=list(step.promised)).state, step.promised
            )

    def average(self):
        if len(self.steps) < 2:
            return
        first, last = (self.steps[n] for n in sorted(self.random.sample(list(self.steps), 2)))
        out, numbers = self.output(), [first.number, last.number]
        forms = [(s.applied, s.frozen, len(s.state["c"])) for s in (first, last)]
        is_alike = forms[0] == forms[1]
        if not is_alike or any(first.state[n] is not last.state[n] for n in last.frozen):
            with pytest.raises(schemagen.MismatchError, match="cannot be averaged"):
                from_a_shell(lambda: schemagen.average(self.folder, out, steps=numbers))
            return
        from_a_shell(lambda: schemagen.average(self.folder, out, steps=numbers))
        mean = {name: (first.state[name] + last.state[name]) / 2 for name in last.weights}
        assert_equal(job().restore(out, last.target(), only=list(mean)).state, mean)

    def check(self):
        for number, step in self.steps.items():
            blank = {name: np.zeros_like(array) for name, array in step.state.items()}
            restored = job(*self.frozen).restore(
                self.folder, blank, step=number, only=list(step.promised)
            )
            assert_equal(restored.state, step.promised)
        if self.steps:  # The statistics are those of this branch, also after a rollback.
            statistics = schemagen.statistics(self.folder, under="c")
            for number, step in self.steps.items():
                assert statistics[number]["c"].max_abs == np.abs(step.state["c"]).max()
