"""The ways to save and restore a state that are compared, behind one interface."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from flax import nnx

import schemagen
from benchmarks.states import State
from generated import pretrain

Target = State | Callable[[], State]  # An abstract state, or its factory.


class Peer:
    """A way to store a state. What its constructor and `open` do is not timed."""

    def __init__(self, directory: str) -> None:
        self.directory = directory

    def open(self, state: State) -> None:
        """Prepares to save."""

    def start(self, state: State, step: int) -> None:
        """Does the part of a save that the training loop waits for."""
        raise NotImplementedError

    def wait(self) -> None:
        """Waits until the save is durable."""

    def close(self) -> None:
        """Undoes `open`."""

    def restore(self, target: Target) -> State:
        """Restores step 1."""
        raise NotImplementedError


def split_abstract(target: Target) -> tuple[Any, Any]:
    return nnx.split(nnx.eval_shape(target) if callable(target) else target)


def host_arrays(state: State) -> list[np.ndarray]:
    return list(map(np.asarray, jax.tree.leaves(nnx.state(state, nnx.Not(nnx.RngKey)))))


class Schemagen(Peer):
    compress = False

    def __init__(self, directory: str) -> None:
        super().__init__(directory)
        if "://" in directory:
            schemagen.steps(directory)  # It makes the bucket's client, as the other peers do.

    def open(self, state: State) -> None:
        self.manager = pretrain.open_manager(self.directory, state, compress=self.compress)

    def start(self, state: State, step: int) -> None:
        self.manager.save(state, step=step)

    def wait(self) -> None:
        self.manager.wait()

    def close(self) -> None:
        self.manager.close()

    def restore(self, target: Target) -> State:
        return pretrain.restore(self.directory, target, step=1).state


class Compressed(Schemagen):
    compress = True


class Orbax(Peer):
    """Orbax's default, which compresses."""

    def new_manager(self) -> ocp.CheckpointManager:
        return ocp.CheckpointManager(self.directory)

    def save_args(self, tree: Any) -> Any:
        return ocp.args.StandardSave(tree)

    def restore_args(self, abstract: Any) -> Any:
        return ocp.args.StandardRestore(abstract)

    def open(self, state: State) -> None:
        self.manager = self.new_manager()

    def start(self, state: State, step: int) -> None:
        self.manager.save(step, args=self.save_args(nnx.state(state)))

    def wait(self) -> None:
        self.manager.wait_until_finished()

    def close(self) -> None:
        self.manager.close()

    def restore(self, target: Target) -> State:
        graphdef, abstract = split_abstract(target)
        with self.new_manager() as manager:
            return nnx.merge(graphdef, manager.restore(1, args=self.restore_args(abstract)))


class UncompressedOrbax(Orbax):
    def new_manager(self) -> ocp.CheckpointManager:
        handler = ocp.PyTreeCheckpointHandler(use_compression=False)
        return ocp.CheckpointManager(self.directory, item_handlers=handler)

    def save_args(self, tree: Any) -> Any:
        return ocp.args.PyTreeSave(tree)

    def restore_args(self, abstract: Any) -> Any:
        device = jax.sharding.make_single_device_sharding(jax.devices()[0])
        shardings = jax.tree.map(lambda _: device, abstract)
        arguments = ocp.checkpoint_utils.construct_restore_args(abstract, shardings)
        return ocp.args.PyTreeRestore(abstract, arguments)


class Safetensors(Peer):
    """One file and an `fsync`, with no snapshot, no commit and no check. It leaves keys out."""

    def start(self, state: State, step: int) -> None:
        file = Path(self.directory, str(step), "state.safetensors")
        file.parent.mkdir(parents=True)
        safetensors.numpy.save_file({str(n): x for n, x in enumerate(host_arrays(state))}, file)
        with open(file, "rb") as written:
            os.fsync(written.fileno())

    def restore(self, target: Target) -> State:
        graphdef, abstract = split_abstract(target)
        keys, others = nnx.split_state(abstract, nnx.RngKey, ...)
        arrays = safetensors.numpy.load_file(Path(self.directory, "1", "state.safetensors"))
        leaves = jax.device_put([arrays[str(number)] for number in range(len(arrays))])
        return nnx.merge(graphdef, keys, jax.tree.unflatten(jax.tree.structure(others), leaves))


class Boto3(Peer):
    """The state's bytes as one object. Joining them is not timed, and they become no arrays."""

    def __init__(self, directory: str) -> None:
        import boto3

        super().__init__(directory)
        self.client = boto3.client("s3")
        self.bucket, _, self.key = directory.removeprefix("s3://").partition("/")

    def open(self, state: State) -> None:
        self.data = b"".join(array.tobytes() for array in host_arrays(state))

    def start(self, state: State, step: int) -> None:
        self.client.upload_fileobj(io.BytesIO(self.data), self.bucket, f"{self.key}/{step}")

    def restore(self, target: Target) -> State:
        self.client.download_fileobj(self.bucket, f"{self.key}/1", io.BytesIO())
        return {}


PEERS: dict[str, type[Peer]] = {
    "schemagen": Schemagen,
    "schemagen, compressed": Compressed,
    "Orbax": Orbax,
    "Orbax, uncompressed": UncompressedOrbax,
    "safetensors": Safetensors,
    "boto3": Boto3,
}
