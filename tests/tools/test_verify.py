"""`schemagen verify`."""

import contextlib
import io

from schemagen.checkpoint.readers.orbax import OrbaxReader
from schemagen.cli import main
from tests.support.damage import (
    flip_largest_chunk,
    numbered,
    save_steps,
)
from tests.support.project import generate, run
from tests.support.states import files, make_state, trained


def test_verify_checks_a_run_and_changes_nothing(module, project):
    directory = project.root / "run"
    save_steps(module, directory, 1, 2, 3)
    assert project.ok("verify", "run").out.count("5 leaves match their checksums") == 3
    flip_largest_chunk(directory / "1")
    (directory / "2/_CHECKPOINT_METADATA").write_text("")
    (directory / "4").mkdir()
    before = files(directory)
    findings = [(f["path"], f["rule"]) for f in project.findings("verify", "run")]
    assert sorted(findings) == [
        ("run/1", "damaged"),
        ("run/2", "damaged"),
        ("run/4", "unfinished-step"),
    ]
    assert "model/big does not match" in run("verify", "run/1").out
    assert [run("verify", name).code for name in ("run", "run/3", "nowhere")] == [1, 0, 3]
    assert files(directory) == before


def test_verify_reads_a_large_array_in_chunks_and_shows_progress(module, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    module.save(tmp_path, numbered(1, size=1 << 25), step=1)
    sizes, read = [], OrbaxReader.read
    monkeypatch.setattr(
        OrbaxReader, "read", lambda *a: sizes.extend(x.nbytes for x in read(*a)) or read(*a)
    )
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stderr(Terminal()) as terminal:
        assert main(["verify", str(tmp_path)]) == 0
    assert max(sizes) <= 2**25 and sum(sizes) > 2**27
    assert "100%" in terminal.getvalue()


def test_verify_prints_the_plan_against_a_lock(project):
    state = trained()
    state["model"].count = state["model"].seen
    del state["model"].seen
    generate().save("run", state)
    factory = f'factory="{make_state.__module__}:make_state"'
    project.schema(options=factory)
    project.ok("lock")
    assert project.rules("verify", "run", "--schema", "job") == {"does-not-restore"}
    project.schema(
        options=factory + ', version=2, migrations={2: [Rename("model/count", "model/seen")]}'
    )
    assert "migrate 1 leaf:\n  model/seen" in project.ok("verify", "run", "--schema", "job").out
