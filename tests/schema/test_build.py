"""`schemagen build` and `init`."""

import subprocess
import sys

import jax.numpy as jnp
import pytest
from flax import nnx

from schemagen.plan.spec import NNX_ANCESTRY, class_name
from tests.support.project import FIELDS, REPOSITORY, schema_source
from tests.support.states import Bag, files, leaves


def python(project, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=project.root, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


BAD_SCHEMAS = {
    "syntax": (schema_source() + "    oops(\n", "job.py:11: invalid-schema syntax error"),
    "type": (
        schema_source(FIELDS.replace("nnx.Param", "nnx.Parm")),
        "job.py:6: unknown-type unknown type 'nnx.Parm'; did you mean 'nnx.Param'?",
    ),
    "bare type": (schema_source('p: Params = Params("Param")'), "did you mean 'nnx.Param'?"),
    "own type": (schema_source('p: Aux = Aux("kinds.Countr")'), "did you mean 'kinds.Counter'?"),
    "module": (schema_source('p: Aux = Aux("kindz.Counter")'), "no module 'kindz'"),
    "path as type": (schema_source('p: Aux = Aux("model/x")'), "goes in `under=`"),
    "no type": (schema_source("p: Aux = Aux(int)"), "is no Variable type"),
    "role": (schema_source("p: Params = Parms()"), "did you mean 'Params'?"),
    "imported role": ("from schemagen import Ephemerel", "did you mean 'Ephemeral'?"),
    "annotation": (schema_source("p: Params = Aux()"), "annotated Params, but its value is Aux"),
    "no annotation": (schema_source("p = Params()"), "'p' needs an annotation"),
    "no value": (schema_source("p: Params"), "needs a role"),
    "two steps": (schema_source(FIELDS + "again: Step = Step()"), "step and again are each a Step"),
    "keyword": (schema_source("lambda: Params = Params()"), "syntax error"),
    "clash": (
        schema_source("restore: Params = Params()"),
        "'restore' clashes with a name in the generated",
    ),
    "pydantic's name": (schema_source("copy: Params = Params()"), "'copy' clashes"),
    "private name": (schema_source(FIELDS + "_hidden: Aux = Aux()"), "starts with `_`"),
    "layout": (schema_source(options='layout="maxtxt"'), "did you mean 'maxtext'?"),
    "option": (schema_source(options="verison=2"), "did you mean 'version'?"),
    "version": (schema_source(options="version=0"), "version: Input should be greater"),
    "factory": (schema_source(options='factory="train.make"'), "module:function"),
    "edit": (schema_source(options='migrations={2: [Rename("a/*", "b")]}'), "same number of `*`"),
    "no edit": (schema_source(options='migrations={2: ["a"]}'), "instance of Edit"),
    "path": (schema_source('p: Params = Params(under="model/**")'), "two `*`"),
    "nothing saved": (schema_source("c: Ephemeral = Ephemeral()"), "nothing to save"),
    "no class": ("x = 1", "defines none"),
    "two classes": (schema_source() + "class Other(Job): pass", "defines Job, Other"),
    "exit": ("raise SystemExit(0)", "SystemExit"),
    "binary": (b"\xff\xfe\x00", "invalid-schema"),
}


@pytest.mark.parametrize("name", BAD_SCHEMAS)
def test_a_bad_schema_gets_one_clear_error_and_touches_nothing(project, name):
    source, message = BAD_SCHEMAS[name]
    project.write("kinds.py", "from flax import nnx\nclass Counter(nnx.Variable): pass")
    project.schema()
    project.ok("build")
    project.schema(name="another")
    project.write("schemas/job.py", source)
    before = files(project.root)
    result = project.run("build")
    assert (result.code, len(result.text.splitlines())) == (1, 1)
    assert message in result.out
    assert files(project.root) == before


@pytest.mark.parametrize("name", ["class", "my-job"])
def test_a_file_that_could_not_be_imported_is_refused(project, name):
    project.schema(name=name)
    assert "rename the file" in project.run("build").out


def test_check_prints_the_diff_and_writes_nothing(project):
    project.schema()
    assert project.run("build", "--check").code == 1
    assert not (project.root / "generated").exists()
    project.ok("build")
    project.ok("build", "--check")
    project.schema(options='layout="linen"')
    before, result = files(project.root), project.run("build", "--check")
    assert (result.code, files(project.root)) == (1, before)
    assert '-        layout="native",\n+        layout="linen",' in result.out


def test_build_removes_only_its_own_orphans(project):
    project.schema()
    gone = project.schema(name="gone")
    project.ok("build")
    project.write("generated/notes.py", "# mine")
    project.write("generated/backup.py", (project.root / "generated/gone.py").read_text())
    gone.unlink()
    project.ok("build")
    assert set(files(project.root / "generated")) == {
        "__init__.py",
        "job.py",
        "notes.py",
        "backup.py",
    }


def test_build_never_overwrites_a_file_that_it_did_not_generate(project):
    project.schema()
    project.write("generated/job.py", "# mine")
    project.write("generated/__init__.py", "# also mine")
    before, result = files(project.root), project.run("build")
    assert (result.code, files(project.root)) == (1, before)
    assert "did not generate it" in result.out


def test_a_users_text_stays_text(project):
    doc, key = (
        '"Quoted" \\n {{ 7 + 7 }} {% raw %} """ \'\'\' é \x00 ends with \\',
        "we\"ird\\ {{x}} 'é'",
    )
    fields = f"__doc__ = {doc!r}\nparams: Params = Params(under={key!r})"
    project.schema(fields, f"version=2, migrations={{2: [Rename({doc!r}, {key!r})]}}")
    project.ok("build")
    module = project.load()
    assert module.__doc__.startswith(doc)
    assert key in module.__doc__
    assert list(leaves(module.partition({key: Bag(w=nnx.Param(jnp.ones(1)))}).params)) == [
        f"{key}/w"
    ]


def test_generated_code_is_clean_and_the_same_everywhere(project):
    project.write(
        "pkg/kinds.py",
        "import jax\nfrom flax import nnx\n\n\nclass Counter(nnx.Variable[jax.Array]): ...\n",
    )
    fields = (
        FIELDS
        + 'counters: Aux = Aux("pkg.kinds.Counter", "nnx.metrics.MetricState", under=["a", "b/*"])'
    )
    edits = 'Rename("a", "b"), Add("c"), Drop("d"), Cast("e", "bfloat16"), Stack("f", "g", axis=1)'
    project.schema(fields, f"version=3, migrations={{2: [], 3: [{edits}]}}")
    project.ok("build")
    text = (project.root / "generated/job.py").read_text()
    assert "import pkg.kinds as" in text
    assert str(project.root) not in text
    for configuration in (["--isolated"], ["--config", str(REPOSITORY / "pyproject.toml")]):
        python(project, "-m", "ruff", "check", "--no-cache", *configuration, "generated")
        python(project, "-m", "ruff", "format", "--no-cache", "--diff", *configuration, "generated")
    python(project, "-m", "schemagen", "build", "--check")  # Under another hash seed.


def test_commands_import_no_jax_and_training_no_compiler(project):
    project.write("kinds.py", "import jax\nclass Counter: pass")
    project.schema(FIELDS + 'n: Aux = Aux("kinds.Counter", under="model")', 'ignore=["unchecked"]')
    project.schema(name="plain", options='ignore=["unchecked"]')
    project.commit()
    python(
        project,
        "-c",
        """if True:
        import sys, schemagen
        assert not {"pydantic", "jax"} & sys.modules.keys()
        from schemagen.cli import main
        for command in ("init", "build", "lint", "breaking --against HEAD", "show job"):
            assert main(command.split()) == 0, command
        assert not {"jax", "flax", "numpy"} & sys.modules.keys()
    """,
    )
    python(
        project,
        "-c",
        """if True:
        import sys
        from generated import plain
        assert not {"pydantic", "jinja2", "schemas"} & sys.modules.keys()
    """,
    )


def test_a_script_may_define_a_type_and_import_its_generated_module(project):
    project.write(
        "train.py",
        """if True:
        import jax.numpy as jnp
        from flax import nnx
        from generated import job

        class Scratch(nnx.Variable): pass

        if __name__ == "__main__":
            print(list(job.partition({"model": nnx.Dict(x=Scratch(jnp.ones(1)))}).scratch))
    """,
    )
    project.schema(FIELDS + 'scratch: Ephemeral = Ephemeral("train.Scratch", under="model")')
    project.ok("build")
    assert python(project, "train.py") == "['model']\n"


def test_a_subclass_overrides_fields_and_merges_options(project):
    project.schema(options='layout="maxtext", version=2, migrations={2: []}', name="_base")
    project.write(
        "schemas/job.py",
        """if True:
        from flax import nnx
        from schemagen import *
        from schemas._base import Job

        class Lora(Job):
            options = Options(layout="linen")
            params: Params = Params(nnx.LoRAParam, under="model")
    """,
    )
    project.ok("build")
    assert "version 2, layout linen" in project.load().__doc__
    assert "nnx.LoRAParam" in project.load().__doc__
    assert not (project.root / "generated/_base.py").exists()


def test_postponed_annotations(project):
    project.write("schemas/job.py", "from __future__ import annotations\n" + schema_source())
    project.ok("build")
    project.write(
        "schemas/job.py",
        "from __future__ import annotations\n" + schema_source("p: Parms = Params()"),
    )
    assert "did you mean 'Params'" in project.run("build").out


def test_the_folders_can_move(project):
    project.write("pyproject.toml", '[tool.schemagen]\nschemas = "my états"\ngenerated = "src/out"')
    project.ok("init")
    assert project.run("build", folder="my états").code == 0
    assert (project.root / "src/out/training.py").exists()
    project.write("pyproject.toml", '[tool.schemagen]\nschema = "x"')
    assert project.run("build").code == 3
    assert "did you mean 'schemas'?" in project.run("build").err


def test_without_schemas_nothing_passes(project):
    for command in (["build"], ["build", "--check"], ["lint"], ["lock"]):
        result = project.run(*command)
        assert (result.code, "schemagen init" in result.err) == (3, True)


def is_variable_type(value):
    return isinstance(value, type) and issubclass(value, nnx.Variable)


def test_the_table_of_flax_types_is_true():
    exported = [*vars(nnx).values(), nnx.metrics.MetricState]
    actual = {}
    for cls in filter(is_variable_type, exported):
        bases = filter(is_variable_type, cls.__mro__)
        actual[class_name(cls)] = set(map(class_name, bases))
    assert actual == NNX_ANCESTRY


def test_the_docstrings_say_what_the_schema_keeps_and_drops(project):
    project.schema(FIELDS + 'base: Frozen = Frozen(under="teacher")')
    project.ok("build")
    module = project.load()
    save = " ".join(module.save.__doc__.split())
    assert "Of base it keeps only the checksums. It drops caches. Args: directory:" in save
    assert "The target supplies caches." in " ".join(module.restore.__doc__.split())
