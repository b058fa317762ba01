"""What the test processes run: `python -m tests.support.scenarios NAME ARGUMENT...`.

Importing this package sets JAX up, and joins the other hosts if there are any.
Grain and Orbax are imported where they are used, since each costs every process a second.
"""

import os

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
HOST = 0
if cluster := os.environ.get("TEST_HOST"):
    HOST, hosts, port = map(int, cluster.split())
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        hosts,
        HOST,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
