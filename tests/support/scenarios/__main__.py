"""Runs the scenario that the first argument names, and prints its result."""

import faulthandler
import json
import os
import sys
import traceback

from tests.support.scenarios import exits, other_writers, replicas, several_hosts, tiers

SUBJECTS = (exits, other_writers, replicas, several_hosts, tiers)

if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    seconds = float(os.environ.get("TEST_HANG", 110))  # Before the test's own timeout.
    faulthandler.dump_traceback_later(seconds)
    try:
        (scenario,) = {getattr(each, name) for each in SUBJECTS if hasattr(each, name)}
        print("RESULT", json.dumps(scenario(*arguments)), flush=True)
    except Exception:
        traceback.print_exc()
        os._exit(1)  # JAX would wait for the other hosts.
