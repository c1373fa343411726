"""The lock of a device. Each `_DeviceLock` opens files of its own, so it stands for a process."""

import fcntl
import math
import os
import signal
import threading
import time

import pytest
import torch

from kernelgauge.model import pauses
from kernelgauge.model.errors import UsageError
from kernelgauge.workers import device_lock, isolation

CPU = torch.device("cpu")
SHARED, EXCLUSIVE = fcntl.LOCK_SH, fcntl.LOCK_EX


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_LOCK_DIR", str(tmp_path))
    return tmp_path


def process():
    return device_lock._DeviceLock("card", CPU)


def can_lock(path, mode):
    with path.open() as file:
        return device_lock._try_lock(file.fileno(), mode)


def start_waiter(mode, entered, label):
    """Returns once the new holder has found that it must wait."""
    lock, waits = process(), threading.Event()
    lock._free_cache = lambda above=0: waits.set()

    def enter():
        with lock.hold(mode):
            entered.append(label)

    thread = threading.Thread(target=enter, daemon=True)
    thread.start()
    waits.wait()
    return thread


def test_readers_share_but_none_overtakes_a_waiting_writer():
    entered = []
    with process().hold(SHARED), process().hold(SHARED):
        threads = [start_waiter(EXCLUSIVE, entered, "writer")]
        threads.append(start_waiter(SHARED, entered, "reader"))
        assert not entered
    for thread in threads:
        thread.join()
    assert entered == ["writer", "reader"]


def test_the_strongest_open_hold_applies(folder):
    lock, path = process(), folder / "card.lock"
    with lock.hold(SHARED):
        with lock.hold(EXCLUSIVE), lock.hold(SHARED):
            assert not can_lock(path, SHARED)
        assert can_lock(path, SHARED) and not can_lock(path, EXCLUSIVE)
    assert can_lock(path, EXCLUSIVE)


def test_a_wait_is_no_hang(monkeypatch):
    sent = []
    monkeypatch.setattr(isolation, "_link", isolation._Link())
    monkeypatch.setattr(pauses, "_pause", None)
    isolation.connect(sent.append, {})
    with process().hold(EXCLUSIVE):
        thread = start_waiter(SHARED, [], "reader")
    thread.join()
    assert [message.patience_s for message in sent] == [math.inf, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_holder_that_is_killed_frees_the_lock_though_its_fork_lives_on(folder):
    reading, writing = os.pipe()
    if (holder := os.fork()) == 0:
        try:
            with device_lock.exclusive(CPU):
                if os.fork() == 0:
                    os.write(writing, str(os.getpid()).encode())
                time.sleep(600)
        finally:
            os._exit(0)
    orphan = int(os.read(reading, 20))
    [path] = folder.glob("*.lock")
    was_held = not can_lock(path, SHARED)
    os.kill(holder, signal.SIGKILL)
    os.waitpid(holder, 0)
    is_free = can_lock(path, EXCLUSIVE)
    os.kill(orphan, signal.SIGKILL)
    os.close(reading)
    os.close(writing)
    assert was_held and is_free


def test_any_user_can_open_the_files(folder):
    umask = os.umask(0o077)
    try:
        with process().hold(SHARED):
            modes = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
    finally:
        os.umask(umask)
    assert modes == {"card.lock": 0o444, "card.queue": 0o444}


def test_a_folder_that_cannot_be_used_is_named(folder, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_LOCK_DIR", str(folder / "missing"))
    with pytest.raises(UsageError, match="KERNELGAUGE_LOCK_DIR"), process().hold(SHARED):
        pass
