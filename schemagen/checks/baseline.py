"""Reads the schemas' locks as they were at a git ref. Nothing from there is ever run."""

import os
import subprocess
from pathlib import Path, PurePosixPath

from schemagen.compiler.project import Project, ProjectError, configure, read_settings
from schemagen.core.documents import MAX_BYTES


def read_baseline(project: Project, ref: str) -> dict[str, bytes | None]:
    """The name of each schema at `ref`, with its lock if it had one."""
    if not ref or ref.startswith("-"):
        raise ProjectError(
            f"{ref!r} is no git ref: a ref is not empty and does not begin with '-'."
        )
    try:
        verify = ("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        commit = _git(project.root, *verify).decode().strip()
    except ProjectError as error:
        raise ProjectError(
            f"Cannot read the ref {ref!r}. In a shallow clone, fetch it first. {error}"
        ) from None

    settings = None
    for blob in _blobs(project.root, commit, "pyproject.toml").values():
        settings = read_settings(_read(project.root, [blob])[0], f"pyproject.toml at {ref}")
    folder = os.path.relpath(configure(project.root, settings).schemas, project.root)
    files = _blobs(project.root, commit, f"{folder}/")
    names = [p.stem for p in files if p.suffix == ".py" and not p.name.startswith(("_", "."))]
    locks = {path.stem: blob for path, blob in files.items() if path.suffix == ".lock"}
    contents = dict(zip(locks, _read(project.root, list(locks.values())), strict=True))
    return {name: contents.get(name) for name in names}


def _blobs(root: Path, commit: str, path: str) -> dict[PurePosixPath, str]:
    blobs = {}
    for entry in _git(root, "ls-tree", "-z", "-l", commit, "--", path).split(b"\0")[:-1]:
        fields, _, name = os.fsdecode(entry).partition("\t")
        _, kind, blob, size = fields.split()
        if kind == "blob":
            if int(size) > MAX_BYTES and name.endswith((".lock", ".toml")):
                raise ProjectError(
                    f"{name} at {commit} is over the limit of {MAX_BYTES >> 20} MiB."
                )
            blobs[PurePosixPath(name)] = blob
    return blobs


def _read(root: Path, blobs: list[str]) -> list[bytes]:
    output = _git(root, "cat-file", "--batch", stdin="".join(f"{b}\n" for b in blobs).encode())
    contents, position = [], 0
    for blob in blobs:
        start = output.index(b"\n", position) + 1
        size = output[position:start].split()[-1]
        if not size.isdigit():
            raise ProjectError(f"git lacks the object {blob}.")
        contents.append(output[start : start + int(size)])
        position = start + int(size) + 1
    return contents


def _git(root: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    # A git hook sets GIT_DIR, which would make git take `root` for the top of the work tree.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        command = ["git", "--literal-pathspecs", *arguments]
        result = subprocess.run(command, cwd=root, env=env, input=stdin, capture_output=True)
    except OSError as error:
        raise ProjectError(f"Cannot run git: {error}") from None
    if result.returncode:
        raise ProjectError(f"git says: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout
