import gc
import os
import subprocess
import sys
import threading

import msgspec
import pytest
import torch

from kvhal.conformance import Outcome, Suite, cases
from kvhal.hal import DeviceError, EventHandle, MemoryHandle, WaitTimeoutError

EXPORTER = """
import threading, msgspec
from kvhal.hal import open_device

cpu = open_device("cpu")
memory = cpu.allocate(4, shareable=True).fill_(9)
event, stream = cpu.create_event(shareable=True), cpu.create_stream()
stream.submit(threading.Event().wait)
stream.record(event)
print(msgspec.json.encode([cpu.export_memory(memory), cpu.export_event(event)]).decode(), flush=True)
input()
"""

EXITS_WITH_WORK_QUEUED = """
import torch
from kvhal.hal import open_device

stream, data = open_device("cpu").create_stream(), torch.zeros(1 << 20)
for _ in range(200):
    stream.submit(lambda: data.add_(1))
stream.submit(lambda: print(int(data[0]), flush=True))
"""


def test_a_killed_exporter_fails_its_event_and_leaves_its_memory_mapped(cpu):
    with subprocess.Popen(
        [sys.executable, "-c", EXPORTER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as peer:
        try:
            handles = msgspec.json.decode(peer.stdout.readline(), type=tuple[MemoryHandle, EventHandle])
            memory, event = cpu.open_memory(handles[0]), cpu.open_event(handles[1])
            (stream := cpu.create_stream()).wait(event)
            with pytest.raises(WaitTimeoutError):
                stream.synchronize(0.01)
        finally:
            peer.kill()
    with pytest.raises(DeviceError, match="ended before its work did"):
        event.wait(60)
    stream.wait(event)
    with pytest.raises(DeviceError, match="ended before its work did"):
        stream.synchronize(60)
    assert memory.tolist() == [9] * 4
    with pytest.raises(DeviceError, match="the exporter must keep it alive"):
        cpu.open_memory(handles[0])


def test_a_failure_reaches_an_opened_event_until_the_next_record(cpu):
    event, stream = cpu.create_event(shareable=True), cpu.create_stream()
    opened = cpu.open_event(cpu.export_event(event))
    stream.submit(lambda: 1 / 0)
    stream.record(event)
    with pytest.raises(DeviceError, match="division by zero"):
        opened.wait(60)
    stream.record(event)
    opened.wait(60)


def test_a_handle_to_freed_memory_never_opens_its_successor(cpu):
    handle = cpu.export_memory(cpu.allocate(8, shareable=True))
    successor = cpu.allocate(8, shareable=True)
    assert cpu.export_memory(successor).token["fd"] == handle.token["fd"]
    with pytest.raises(DeviceError, match="it is gone"):
        cpu.open_memory(handle)


def test_damaged_and_foreign_handles_are_refused(cpu):
    handle = cpu.export_memory(memory := cpu.allocate(8, shareable=True))
    for change in (
        {"size_bytes": 9},
        {"size_bytes": -1},
        {"token": {}},
        {"token": {**handle.token, "pid": "x"}},
    ):
        with pytest.raises(DeviceError):
            cpu.open_memory(msgspec.structs.replace(handle, **change))
    with pytest.raises(ValueError, match="is not for cpu:0"):
        cpu.open_memory(msgspec.structs.replace(handle, device_identity="another host"))
    with pytest.raises(DeviceError, match="does not name an event"):
        cpu.open_event(EventHandle(handle.platform, handle.device_identity, handle.token))
    assert cpu.open_memory(handle).nbytes == memory.nbytes


def test_only_shareable_runs_of_bytes_are_exported(cpu):
    with pytest.raises(ValueError, match="shareable=True"):
        cpu.export_memory(torch.zeros(8))
    with pytest.raises(ValueError, match="not one run of bytes"):
        cpu.export_memory(cpu.allocate(8, shareable=True)[::2])
    with pytest.raises(ValueError, match="shareable=True"):
        cpu.export_event(cpu.create_event())


def test_a_handle_does_not_print_its_secret(cpu):
    handle = cpu.export_memory(cpu.allocate(8, shareable=True))
    assert handle.token["name"] not in f"{handle!r} {handle}"


def test_queued_work_ends_before_the_process_does():
    ended = subprocess.run([sys.executable, "-c", EXITS_WITH_WORK_QUEUED], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "200\n", "")


def test_nothing_leaks(cpu):
    def descriptors():
        return set(os.listdir("/proc/self/fd"))

    gc.collect()
    threads, before = set(threading.enumerate()), descriptors()
    with Suite(cpu) as suite:
        assert Outcome.FAILED not in {suite.run(case).outcome for case in cases("torch") if case.check.probed}
    cpu.create_stream().synchronize(60)  # Dropped, never closed.
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(20)
        assert not thread.is_alive()
    gc.collect()
    assert len(descriptors()) <= len(before)
