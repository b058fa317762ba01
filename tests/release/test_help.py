"""Every public name is typed and explained, and the examples in its docstring run."""

import doctest
import inspect
import subprocess
import sys

import pytest

import schemagen
import schemagen.testing
from generated import pretrain
from tests.support.project import REPOSITORY
from tests.support.states import make_state, train_step

OURS = {name: getattr(schemagen, name) for name in dir(schemagen)}
OURS["assert_resumes"] = schemagen.testing.assert_resumes
GENERATED = {
    name: value
    for name, value in vars(pretrain).items()
    if getattr(value, "__module__", None) == pretrain.__name__ and not name.startswith("_")
}
METHODS = {f"Manager.{n}": x for n, x in vars(schemagen.Manager).items() if not n.startswith("_")}


def test_dir_lists_the_public_names_and_nothing_else():
    assert {*schemagen.__all__, "Base", "Manager", "Report", "Restored"} <= OURS.keys()
    assert not [name for name, value in OURS.items() if inspect.ismodule(value)]


def test_each_has_a_docstring_that_names_its_arguments():
    for name, value in (OURS | GENERATED | METHODS).items():
        assert (text := value.__doc__), name
        if inspect.isfunction(value):
            signature = inspect.signature(value)
            assert [
                x for x in signature.parameters if x != "self" and f"{x}: " not in text
            ] == [], name
            assert signature.return_annotation is None or "Returns:" in text or "Yields:" in text, (
                name
            )


@pytest.mark.parametrize("name", [name for name, value in OURS.items() if ">>>" in value.__doc__])
def test_the_example_runs(name, module, project):
    names = OURS | {"job": module, "make_state": make_state, "train_step": train_step}
    test = doctest.DocTestParser().get_doctest(OURS[name].__doc__, names, name, None, None)
    lines = []
    assert doctest.DocTestRunner().run(test, out=lines.append).failed == 0, "".join(lines)


@pytest.mark.slow
def test_a_type_checker_knows_the_state_and_the_keywords(tmp_path):
    (tmp_path / "use.py").write_text("""
from typing import NamedTuple, assert_type
from generated import pretrain
from schemagen import Options, Params, Restored

class State(NamedTuple):
    step: int

def make() -> State: return State(0)
def released(restored: Restored) -> None: restored.state.anything

assert_type(pretrain.restore("run", make).state, State)
assert_type(pretrain.restore("run", make()).state, State)
assert_type(pretrain.from_checkpoint({}, make), State)
with pretrain.open_manager("run", make) as manager:
    assert_type(manager.restore_or_init(), Restored[State])
Options(layout="linen", version=2)
Options(layuot="linen")  # type: ignore[call-arg]
Options(layout="flax")  # type: ignore[arg-type]
Params(under=1)  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
