"""Processes that are signalled, killed or forked, or whose disk fails."""

import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import jax

from schemagen.checkpoint.save import snapshot
from schemagen.storage import commits
from tests.support import processes, states
from tests.support.damage import names, numbered
from tests.support.scenarios.common import (
    barrier,
    file_size_limit,
    fingerprint,
    fresh,
    make,
    mesh,
    module,
    other,
    outcome,
    sharded,
    train,
)


def save_forever(root, commit_file):
    options = {"keep": 1, "commit_file": commit_file == "True"}
    with module.open_manager(root, lambda: numbered(0), **options) as manager:
        for step in itertools.count(manager.restore_or_init().step + 1):
            manager.save(numbered(step), step=step)
            print(step, flush=True)


def until_preempted(root):
    with module.open_manager(root, lambda: numbered(0), every=10**9) as manager:
        for step in itertools.count(1):
            manager.save(numbered(step), step=step)
            if step == 3:
                print("ready", flush=True)
            if manager.preempted:
                print("saved", step, flush=True)
                return


def ignoring_sigterm(root, in_a_thread):
    def loop():
        with module.open_manager(root, lambda: numbered(0), every=10**9) as manager:
            for step in range(1, 1000):
                manager.save(numbered(step), step=step)
                time.sleep(0.01)
                if step == 3:
                    os.kill(os.getpid(), signal.SIGTERM)

    if in_a_thread == "False":
        return loop()
    thread = threading.Thread(target=loop)
    thread.start()
    return thread.join()


def exit_without_close(root, how):
    manager = module.open_manager(root, lambda: numbered(0, 1 << 22))
    if how != "dropped":
        globals()["kept until exit"] = manager
    manager.save(numbered(1, 1 << 22), step=1)
    if how == "failing":
        manager.wait()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    manager.save(numbered(2, 1 << 22), step=2)


def failed_write(root):
    with module.open_manager(root, lambda: numbered(0), keep=1, every=2) as manager:
        manager.save(numbered(2), step=2)
        manager.wait()
        with file_size_limit(1 << 14):
            manager.save(numbered(4), step=4)
            for _ in range(3000):
                time.sleep(0.01)
                if failure := outcome(lambda: manager.save(None, step=5)):
                    break
        return {
            "error": failure,
            "latest": manager.latest_step(),
            "left": names(root),
            "saved again": manager.save(numbered(4), step=4),
        }


def interrupted(root, where):
    """Ctrl-C comes a moment after `where` begins, and the script catches it."""
    state, caught = numbered(1, 1 << 24), False
    manager = module.open_manager(root, lambda: numbered(0, 1 << 24))
    timer = threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT))
    try:
        if where == "wait":
            manager.save(state, step=1)
        timer.start()
        manager.wait() if where == "wait" else manager.save(state, step=1)
        time.sleep(10)
    except KeyboardInterrupt:
        caught = True
    manager.wait()
    return {"caught": caught, "saved": names(root)}


def forked_workers(root):
    with module.open_manager(root, lambda: numbered(0)) as manager:
        manager.save(numbered(1), step=1)
        workers = [
            multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            for _ in range(8)
        ]
        for worker in workers:
            worker.start()
            worker.terminate()
        for worker in workers:
            worker.join(20)
        return {
            "exit codes": sorted({worker.exitcode for worker in workers}),
            "saved": manager.save(numbered(2), step=2),
            "preempted": manager.preempted,
        }


def killed_before_commit(root, commit_file):
    for kind in (commits.ByRename, commits.ByMarker):
        kind.commit = lambda self, staging: os.kill(os.getpid(), signal.SIGKILL)
    module.save(root, numbered(2, 1 << 24), step=2, commit_file=commit_file == "True")


def small_disk(root):
    """The disk holds two and a half states of 64 MiB."""
    results, folder = [], Path(root, "run")
    for commit_file in (False, True):
        module.save(folder, numbered(1, 1 << 24), step=1)
        assert processes.run_alone("killed_before_commit", folder, commit_file).code == -9
        target = numbered(0, 1 << 24)
        with module.open_manager(folder, target, keep=1, commit_file=commit_file) as manager:
            for step in range(manager.restore_or_init().step + 1, 4):
                manager.save(numbered(step, 1 << 24), step=step)
            states.assert_same(manager.restore().state, numbered(3, 1 << 24))
        results.append(names(folder))
        shutil.rmtree(folder)
    return results


def _fail_without_close(root):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 12, 1 << 12))
    globals()["kept until exit"] = manager = module.open_manager(root, numbered(0))
    manager.save(numbered(1), step=1)


def careless_child(root):
    child = multiprocessing.get_context("fork").Process(target=_fail_without_close, args=(root,))
    child.start()
    child.join()
    return child.exitcode


def demo_life(root, kill_after):
    """Trains under a mesh, from wherever the run stands."""
    with jax.set_mesh(mesh()), module.open_manager(root, make, every=2) as manager:
        restored = manager.restore_or_init()
        for step in range(restored.step, 8):
            states.train_step(restored.state, step)
            manager.save(restored.state, step=step + 1)
            if step + 1 == int(kill_after):
                barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        module.save(root, restored.state, step=9)
        final = module.restore(root, other).state
    assert snapshot.is_on_accelerator(final["model"].table.get_value())
    return {"from": restored.step, "exact": fingerprint(final) == fingerprint(train(fresh(), 0, 8))}


def late_sigterm(root):
    with module.open_manager(root, lambda: numbered(0)) as manager:
        manager.save(numbered(1), step=1)
        signal.raise_signal(signal.SIGTERM)
    time.sleep(10)


def sigterm_after_close(root):
    """JAX's own handler notes the signal, where the default one would end the process."""
    module.open_manager(root, sharded, mesh=mesh()).close()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(1)  # JAX hangs if it shuts down while its hosts are agreeing on the signal.
    barrier()
    return "alive"
