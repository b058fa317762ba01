"""What release 0.4 guessed at still opens whole."""

import shutil
from pathlib import Path

import jax
import pytest

import schemagen
from tests.release.guessed import FIELDS, TOKEN, Phase, config, make
from tests.support.project import generate, run

STORED = Path(__file__).with_name("stored") / "0.4.0/guessed"
PLAIN = {"peak": 0.1, "decay_steps": 100}


def text_of(step):
    return (step / "_CHECKPOINT_METADATA").read_text()


@pytest.mark.parametrize("settings", [config(schedule=PLAIN), config(**PLAIN)])
def test_it_resumes_with_one_accept_in_place_of_its_closure(tmp_path, settings):
    folder = shutil.copytree(STORED, tmp_path / "run")
    with generate(FIELDS).open_manager(folder, make, config=settings) as manager:
        with pytest.raises(schemagen.ConfigError, match=r'accept=\["schedule"\]'):
            manager.restore_or_init()
        state = manager.restore_or_init(accept=["schedule"]).state
        model = state["model"]
        assert (model.w[0], model.beta, model.losses) == (2, 1, [1, 2])
        assert (model.phase, model.warm) == (Phase.ANNEAL, False)
        assert [x[0] for x in jax.tree.leaves(state["norms"]) if x.ndim] == [2, 2]
        with pytest.raises(schemagen.StateError, match="model/warm"):
            manager.save(state, step=3)
    assert TOKEN not in text_of(folder / "3") and "never changed" not in text_of(folder / "3")
    job = generate(FIELDS + '\nwarm: Aux = Aux(under="model/warm")')
    with job.open_manager(folder, make, config=settings) as manager:
        assert manager.restore_or_init().state["model"].warm is False
    changed = settings | {"data": "https://host/c4?split=test"}
    with job.open_manager(folder, make, config=changed) as manager:  # noqa: SIM117
        with pytest.raises(schemagen.ConfigError, match="data: "):
            manager.restore_or_init()


def test_its_token_is_guarded_and_never_shown():
    settings = config(gemini_key=TOKEN[::-1])
    with generate(FIELDS).open_manager(STORED, make, config=settings, may_change="schedule") as manager:  # noqa: SIM117 # fmt: skip
        with pytest.raises(schemagen.ConfigError, match="gemini_key: ") as refusal:
            manager.restore_or_init()
    assert TOKEN in text_of(STORED / "2")
    assert TOKEN not in str(refusal.value) + run("show", STORED).text


def test_its_copy_and_its_average_leave_out_the_unchanged_statics(tmp_path):
    schemagen.copy(STORED, tmp_path / "copy")
    schemagen.average(STORED, tmp_path / "mean", last=2)
    for name in ("copy", "mean"):
        assert TOKEN not in text_of(tmp_path / name / "2")
        assert "never changed" in text_of(STORED / "2") and "never changed" not in text_of(tmp_path / name / "2")  # fmt: skip
    mean = generate(FIELDS).restore(tmp_path / "mean", make).state
    assert [x[0] for x in jax.tree.leaves(mean["norms"]) if x.ndim] == [1.5, 1.5]
    options = {"config": config(), "may_change": ["schedule"]}
    with generate(FIELDS).open_manager(tmp_path / "copy", make, **options) as manager:
        assert manager.restore_or_init().state["model"].beta == 1
