"""Each kind of state, under each kind of config, is restarted in a new process after each change.

`make upgrade` names an older Python in `FIRST_PYTHON`, which then runs the first life.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.restarts.lives import CONFIGS, HARMLESS, REAL
from tests.support.project import REPOSITORY


def run_life(python, life, kind, folder):
    hydra = Path(python).parents[1] / "hydra"  # `make install` puts it there.
    path = os.pathsep.join(map(str, [hydra, REPOSITORY]))
    env = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": str(len(life))}
    env |= {"KERAS_BACKEND": "jax", "KERAS_HOME": str(folder)}
    command = [python, "-m", "tests.restarts.lives", life, kind]
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.partition("RESULT")[2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen", "equinox", "keras", "rl"])
def test_a_harmless_change_resumes_exactly_and_a_real_one_is_refused(kind, tmp_path):
    first_python = os.environ.get("FIRST_PYTHON", sys.executable)
    uninterrupted = run_life(first_python, "first", kind, tmp_path)
    restarted = run_life(sys.executable, "second", kind, tmp_path)
    # Another JAX may round the next update in another way.
    steps = ["2", "3"] if first_python == sys.executable else ["2"]
    assert len(restarted) == len(CONFIGS)
    for config, outcomes in restarted.items():
        assert len(set(uninterrupted[config].values())) == 4
        for change in HARMLESS:
            assert list(outcomes[change]) == ["2", "3"], (config, change, outcomes[change])
            for step in steps:
                assert outcomes[change][step] == uninterrupted[config][step], (config, change, step)
        for change in REAL:
            assert outcomes[change] in ("ConfigError", "MismatchError"), (config, change)
