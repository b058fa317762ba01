"""Every public name is typed and explained, and the examples in its docstring run."""

import doctest
import inspect
import pydoc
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
GENERATED = {name: getattr(pretrain, name) for name in pretrain.__all__ if name != "CollectionName"}
METHODS = {f"Manager.{n}": x for n, x in vars(schemagen.Manager).items() if not n.startswith("_")}


def test_dir_lists_the_public_names_and_nothing_else():
    assert {*schemagen.__all__, "Base", "Manager", "Report", "Restored"} <= OURS.keys()
    assert not [name for name, value in OURS.items() if inspect.ismodule(value)]


def test_each_has_a_docstring_that_names_its_arguments():
    for name, value in (OURS | GENERATED | METHODS).items():
        text = value.__doc__
        assert text, name
        if not inspect.isroutine(value):
            continue
        signature = inspect.signature(value)
        for parameter in signature.parameters:
            assert parameter == "self" or f"{parameter}: " in text, name
        if signature.return_annotation is not None:
            assert "Returns:" in text or "Yields:" in text, name


def test_help_on_a_generated_module_explains_every_function():
    page = pydoc.render_doc(pretrain, renderer=pydoc.plaintext)
    for name, value in GENERATED.items():
        assert value.__doc__.splitlines()[0] in page, name
    assert "keep_every: multiples of this" in page
    assert "It keeps params, opt_state, step and nnx_aux. It drops caches." in page


def test_the_readmes_schema_compiles_to_under_200_lines():
    assert len(inspect.getsource(pretrain).splitlines()) < 200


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
assert_type(pretrain.import_weights("folder", make).state, State)
assert_type(pretrain.partition(make()), pretrain.Parts)
pretrain.merge(make())  # type: ignore[arg-type]
pretrain.restore("run", make, only=["parms"])  # type: ignore[list-item]
pretrain.open_manager("run", make, kepe=1)  # type: ignore[call-overload]
pretrain.save("run", make(), stpe=1)  # type: ignore[call-arg]
pretrain.export_weights("folder", make(), dtpye=1)  # type: ignore[call-arg]
Options(layout="linen", version=2)
Options(layuot="linen")  # type: ignore[call-arg]
Options(layout="flax")  # type: ignore[arg-type]
Params(under=1)  # type: ignore[arg-type]
""")
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
