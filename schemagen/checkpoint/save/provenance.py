"""Where a step comes from. It names no user, machine, argument or environment variable."""

import functools
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax

from schemagen.fields import Json

_PACKAGES = ("schemagen-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_GIT_SECONDS = 5


@functools.cache
def provenance() -> Json:
    """As it was when this process first asked. What cannot be known is left out."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    found: Json = {}
    folder = Path()
    if file is not None:
        found["script"] = _script_name(Path(file))
        folder = Path(file).absolute().parent
    found |= _read_git(folder)
    found["versions"] = _versions()
    found["devices"] = {
        "kind": jax.local_devices()[0].device_kind,
        "count": jax.device_count(),
        "hosts": jax.process_count(),
    }
    return found


def _script_name(file: Path) -> str:
    """Never its whole path, which may hold a user's name."""
    spec = sys.modules["__main__"].__spec__
    if spec is None:  # It was not run with -m.
        return file.name
    return spec.name.replace(".", "/") + file.suffix


def _read_git(folder: Path) -> Json:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = os.fsdecode(result.stdout).splitlines()
    for line in lines:
        commit = line.removeprefix("# branch.oid ")
        if commit not in (line, "(initial)"):
            return {"commit": commit, "dirty": any(not each.startswith("#") for each in lines)}
    return {}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package.removesuffix("-jax")] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions
