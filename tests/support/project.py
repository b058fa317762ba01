"""Projects on disk, driven through the command as a user drives them."""

import contextlib
import functools
import io
import json
import subprocess
import tempfile
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

from schemagen.cli import main

REPOSITORY = Path(__file__).parents[2]

FIELDS = """\
params: Params = Params("nnx.Param", under="model")
opt_state: OptState = OptState(under="optimizer/opt_state")
step: Step = Step(under="optimizer/step")
nnx_aux: Aux = Aux(under="model")
caches: Ephemeral = Ephemeral("nnx.Cache", "nnx.Intermediate", under="model")
"""


def schema_source(fields=FIELDS, options=""):
    body = f"options = Options({options})\n{textwrap.dedent(fields)}"
    return f"from schemagen import *\n\n\nclass Job(Schema):\n{textwrap.indent(body, '    ')}"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())


class Project:
    def __init__(self, root):
        self.root = root

    def write(self, name, text):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    def schema(self, fields=FIELDS, options="", name="job"):
        return self.write(f"schemas/{name}.py", schema_source(fields, options))

    def run(self, *arguments, folder="."):
        with contextlib.chdir(self.root / folder):
            return run(*arguments)

    def ok(self, *arguments):
        result = self.run(*arguments)
        assert result.code == 0, result.text
        return result

    def findings(self, *arguments):
        result = self.run(*arguments, "--format", "json")
        assert result.out, result.err
        return json.loads(result.out)["findings"]

    def rules(self, *arguments):
        return {finding["rule"] for finding in self.findings(*arguments)}

    def load(self, name="job"):
        return load_module(self.root / "generated" / f"{name}.py")

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(
            ["git", *identity, *arguments], cwd=self.root, check=True, capture_output=True
        )

    def commit(self):
        self.git("init", "-q")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "state")


def load_module(file):
    module = types.ModuleType(file.stem)
    exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    return module


@functools.cache
def rebuild(schemas, name):
    """The module that today's `schemagen build` makes of a stored schema."""
    with tempfile.TemporaryDirectory() as root:
        project = Project(Path(root))
        project.write(f"schemas/{name}.py", (schemas / f"{name}.py").read_bytes())
        project.ok("build")
        return project.load(name)


@functools.cache
def generate(fields=FIELDS, options="", name="job"):
    """The module that `schemagen build` makes of these fields."""
    with tempfile.TemporaryDirectory() as root:
        project = Project(Path(root))
        project.schema(fields, options, name)
        project.ok("build")
        return project.load(name)


def standard(layout="native"):
    return generate(options=f"layout={layout!r}")
