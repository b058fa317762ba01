"""Runs the code blocks of one page in the working directory, as a reader would.

A Python block that begins with `# name.py` is that file. A console block is run, and each line of
its expected output must appear, in order; `...` stands for any text.
"""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.project import REPOSITORY, Project

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"# (\S+\.py)\n")
TUTORIAL = REPOSITORY / "docs/tutorial.md"
project = Project(Path.cwd())


def run_console(text):
    for session in text.split("$ ")[1:]:
        command, *expected = session.splitlines()
        result = subprocess.run(
            command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        pattern = ".*".join(re.escape(part) for line in expected for part in line.split("..."))
        assert result.returncode == 0 and re.search(pattern, result.stdout, re.DOTALL), (
            f"$ {command}\n{result.stdout}"
        )
    importlib.invalidate_caches()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("generated", "train")]:
        del sys.modules[name]


def main(page):
    sys.dont_write_bytecode = True
    for role in ("AUTHOR", "COMMITTER"):
        os.environ |= {f"GIT_{role}_NAME": "test", f"GIT_{role}_EMAIL": "test@example.invalid"}
    if Path(page) != TUTORIAL:  # It starts from nothing.
        schema = "README.md" if Path(page).name == "README.md" else "docs/schemas.md"
        for shared in (REPOSITORY / schema, TUTORIAL):  # The schema and the state.
            _, text = BLOCK.findall(shared.read_text())[0]
            project.write(FILE.match(text)[1], text)
        run_console("$ git init\n$ schemagen build")
    namespace = {"__name__": "__main__"}
    for language, text in BLOCK.findall(Path(page).read_text()):
        if language == "console":
            run_console(text)
        elif file := FILE.match(text):
            project.write(file[1], text)
        else:
            exec(compile(text, page, "exec"), namespace)


if __name__ == "__main__":
    main(sys.argv[1])
