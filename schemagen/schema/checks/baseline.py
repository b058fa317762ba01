"""Reads the schemas' locks as they were at a git ref. Nothing from there is ever run."""

import io
import os
import subprocess
from pathlib import Path, PurePosixPath

from schemagen.fields import MAX_BYTES
from schemagen.schema.compiler.project import Project, ProjectError, configure, read_settings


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

    folder = _schemas_folder(project.root, commit, ref)
    names = []
    lock_blobs = {}
    for path, blob in _blobs(project.root, commit, f"{folder}/").items():
        if path.suffix == ".lock":
            lock_blobs[path.stem] = blob
        elif path.suffix == ".py" and not path.name.startswith(("_", ".")):
            names.append(path.stem)
    contents = _read(project.root, list(lock_blobs.values()))
    locks = dict(zip(lock_blobs, contents, strict=True))
    return {name: locks.get(name) for name in names}


def _schemas_folder(root: Path, commit: str, ref: str) -> str:
    """Where the schemas lay at that commit, from `root`."""
    blobs = list(_blobs(root, commit, "pyproject.toml").values())
    settings = None
    if blobs:
        (pyproject,) = _read(root, blobs)
        settings = read_settings(pyproject, f"pyproject.toml at {ref}")
    return os.path.relpath(configure(root, settings).schemas, root)


def _blobs(root: Path, commit: str, path: str) -> dict[PurePosixPath, str]:
    """The object id of each file at `path`."""
    listing = _git(root, "ls-tree", "-z", "-l", commit, "--", path)
    blobs = {}
    for entry in listing.split(b"\0")[:-1]:
        fields, _, name = os.fsdecode(entry).partition("\t")
        _mode, kind, blob, size = fields.split()
        if kind != "blob":
            continue
        if int(size) > MAX_BYTES and name.endswith((".lock", ".toml")):
            raise ProjectError(f"{name} at {commit} is over the limit of {MAX_BYTES >> 20} MiB.")
        blobs[PurePosixPath(name)] = blob
    return blobs


def _read(root: Path, blobs: list[str]) -> list[bytes]:
    request = "".join(f"{blob}\n" for blob in blobs)
    # For each, git prints a line that ends in its size, then its content and a newline.
    output = io.BytesIO(_git(root, "cat-file", "--batch", stdin=request.encode()))
    contents = []
    for blob in blobs:
        size = output.readline().split()[-1]
        if not size.isdigit():
            raise ProjectError(f"git lacks the object {blob}.")
        contents.append(output.read(int(size)))
        output.readline()
    return contents


def _git(root: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    # A git hook sets GIT_DIR, which would make git take `root` for the top of the work tree.
    env = dict(os.environ)
    env.pop("GIT_DIR", None)
    env.pop("GIT_WORK_TREE", None)
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        result = subprocess.run(command, cwd=root, env=env, input=stdin, capture_output=True)
    except OSError as error:
        raise ProjectError(f"Cannot run git: {error}") from None
    if result.returncode:
        raise ProjectError(f"git says: {result.stderr.decode(errors='replace').strip()}")
    return result.stdout
