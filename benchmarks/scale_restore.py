"""The bytes that four hosts read from a bucket to restore a replicated state.

tests/bucket/run python -m benchmarks.scale_restore
"""

from benchmarks.sizes import sized
from benchmarks.tables import heading, row
from tests.support import bucket
from tests.support.processes import run_hosts

HOSTS = sized(4, 2)
LEAVES = sized(60, 1)  # Of about a MiB each.
MEBIBYTE = 1 << 20

if __name__ == "__main__":
    results = run_hosts("replicated_restore", f"{bucket.URL}/replicated", LEAVES, hosts=HOSTS)
    for result in results:
        assert not result["differing"], result
    heading("The state")
    row(
        f"Bytes read from a bucket when {HOSTS} hosts restore a replicated state",
        results[0]["bytes read"] / MEBIBYTE,
        results[0]["state bytes"] / MEBIBYTE,
        unit="MiB",
    )
