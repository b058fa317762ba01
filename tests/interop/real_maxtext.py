"""Round trips with the real MaxText, in its own environment: `make interop`."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.update(
    DECOUPLE_GCLOUD="TRUE",
    JAX_PLATFORMS="cpu",
    HF_HUB_OFFLINE="1",
    TRANSFORMERS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)

import jax
import maxtext
from flax import nnx
from maxtext.common import train_state_nnx

from generated import maxtext as module
from tests.support import plain_orbax, states
from tests.support.optimizers import with_both_rates

# Everything that would contact a cloud service is off.
SWITCHED_OFF = """
    enable_goodput_recording monitor_goodput monitor_step_time_deviation enable_gcp_goodput_metrics
    enable_gcp_step_deviation_metrics report_heartbeat_metric_for_gcp_monitoring gcs_metrics
    report_performance_metric_for_gcp_monitoring enable_tensorboard use_vertex_tensorboard
    managed_mldiagnostics managed_mldiagnostics_on_demand_profiling save_config_to_gcs enable_wandb
    enable_checkpoint_cloud_logger log_config async_checkpointing save_checkpoint_on_start
"""
SETTINGS = """
    hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic attention=dot_product
    jax_cache_dir= enable_checkpointing=true checkpoint_period=1000 per_device_batch_size=2
    max_target_length=16 max_prefill_predict_length=8 dtype=float32 learning_rate=1e-2
    learning_rate_schedule_steps=10 warmup_steps_fraction=0.0 scan_layers=true opt_type=adamw
    dropout_rate=0.1 vocab_size=64 base_emb_dim=16 base_mlp_dim=32 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=8 base_num_decoder_layers=2
"""


def arguments(root, run, steps):
    base = Path(maxtext.__file__).parent / "configs/base.yml"
    off = [f"{name}=false" for name in SWITCHED_OFF.split()]
    return [
        str(base),
        *off,
        *SETTINGS.split(),
        f"base_output_directory={root}",
        f"run_name={run}",
        f"steps={steps}",
    ]


def train(root, run, steps):
    """The loss of each step that the real trainer takes."""
    metrics = Path(root, f"{run}-{steps}.jsonl")
    command = [
        sys.executable,
        "-m",
        "maxtext.trainers.pre_train.train",
        *arguments(root, run, steps),
    ]
    result = subprocess.run([*command, f"metrics_file={metrics}"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    rows = map(json.loads, metrics.read_text().splitlines())
    return {int(row["step"]): row["learning/loss"] for row in rows}


def state_of(root, run):
    """The state with which MaxText would begin, or resume, that run."""
    from maxtext.configs import pyconfig
    from maxtext.utils import train_utils

    jax.config.update("jax_default_prng_impl", "unsafe_rbg")  # As its trainer does.
    config = pyconfig.initialize(["train", *arguments(root, run, 5)])
    state = train_utils.setup_train_loop(config, None)[-1]
    return state if isinstance(state, nnx.State) else nnx.state(state)


def check_the_trainer(root):
    train(root, "theirs", 3)
    theirs = state_of(root, "theirs")
    restored = module.restore(root / "theirs/checkpoints", state_of(root, "fresh"))
    assert restored.step == 3
    states.assert_same(restored.state, theirs)
    print(f"We restore MaxText's checkpoint: {len(states.leaves(theirs))} leaves exact.")

    # MaxText names a step after the last one completed.
    module.save(root / "ours/checkpoints", restored.state, step=restored.step - 1)
    states.assert_same(state_of(root, "ours"), theirs)
    print("MaxText restores our checkpoint: every leaf exact.")

    ours, own, uninterrupted = (
        train(root, "ours", 5),
        train(root, "theirs", 5),
        train(root, "whole", 5),
    )
    assert list(ours) == [3, 4] and ours == own, (ours, own)
    print(f"Next losses from ours {ours}, from its own {own}, uninterrupted {uninterrupted}.")
    final = [
        states.tree_leaves(plain_orbax.read_tree(root / run / "checkpoints/4/items"))
        for run in ("ours", "theirs")
    ]
    states.assert_same_arrays(*final)


def check_the_metadata(root):
    from maxtext.common import checkpointing

    run = root / "theirs/checkpoints"
    with module.open_manager(run, state_of(root, "fresh")) as manager:
        manager.save(manager.restore_or_init().state, step=5)
    assert checkpointing.load_checkpoint_metadata(str(run / "5/items"))["scan_layers"] is True
    print("MaxText finds its `scan_layers` in the checkpoint that our manager added to its run.")


def check_the_trees():
    for name, tx in with_both_rates().items():
        state = train_state_nnx.TrainStateNNX(**states.nudge(states.make_state(tx=tx)))
        ours, theirs = (
            module.to_checkpoint(state),
            train_state_nnx.to_checkpoint_dict(nnx.state(state)),
        )
        assert jax.tree.structure(ours) == jax.tree.structure(theirs), name
        states.assert_same_arrays(states.tree_leaves(ours), states.tree_leaves(theirs))
    print(
        f"Our tree equals to_checkpoint_dict for {len(with_both_rates())} optimizer and rate pairs."
    )


if __name__ == "__main__":
    check_the_trees()
    with tempfile.TemporaryDirectory() as folder:
        check_the_trainer(Path(folder))
        check_the_metadata(Path(folder))
