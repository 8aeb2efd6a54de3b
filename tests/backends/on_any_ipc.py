"""Handles between two processes that number the devices differently."""

import os
import subprocess
import sys
import tempfile

import msgspec
import pytest

from kvhal.hal import DeviceError, EventHandle, MemoryHandle, WaitTimeoutError
from tests.backends.exporter import DATA
from tests.engine.rig import Rig, tokens_of
from tests.sidecar.sidecar import SidecarProcess


@pytest.fixture
def exporter(backend):
    environment = {**os.environ, backend.visible_variable: "1"}
    command = [sys.executable, "-m", "tests.backends.exporter"]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        yield process
        process.kill()


def advance(exporter):
    exporter.stdin.write(b"\n")
    assert exporter.stdout.readline() == b"null\n"


def test_handles_follow_the_device_and_carry_failures(backend, device, exporter):
    handles = msgspec.json.decode(exporter.stdout.readline(), type=tuple[MemoryHandle, EventHandle])
    with pytest.raises(ValueError, match="is not for"):
        backend.open(0).open_memory(handles[0])
    refuses_damaged_handles(device, *handles)

    memory, event = device.open_memory(handles[0]), device.open_event(handles[1])
    stream, host = device.create_stream(), device.allocate_host(len(DATA) - 100)
    assert event.done()
    stream.wait(event)
    stream.synchronize(30)

    advance(exporter)
    stream.wait(event)
    stream.copy(host.tensor, memory)
    stream.synchronize(30)
    assert bytes(host.view) == DATA[100:]

    advance(exporter)
    stream.wait(event)
    for wait in (event.wait, stream.synchronize):
        with pytest.raises(DeviceError, match="the exporter's work failed"):
            wait(30)

    advance(exporter)
    event.wait(30)

    advance(exporter)
    with pytest.raises(WaitTimeoutError):
        event.wait(0.1)
    exporter.kill()
    exporter.wait()
    with pytest.raises(DeviceError, match="ended before its work did"):
        event.wait(30)


def refuses_damaged_handles(device, memory, event):
    def changed(handle, /, **fields):
        return msgspec.structs.replace(handle, token={**handle.token, **fields})

    for fields in (
        {"start": 101},
        {"start": -1},
        {"offset": -8},
        {"handle": "not hex"},
        {"size_bytes": "many"},
    ):
        with pytest.raises(DeviceError, match="is damaged"):
            device.open_memory(changed(memory, **fields))
    with pytest.raises(DeviceError, match="is damaged"):
        device.open_memory(msgspec.structs.replace(memory, token={}))
    with pytest.raises(DeviceError, match="is damaged"):
        device.open_event(changed(event, event="not hex"))
    with pytest.raises(DeviceError, match="could not open"):
        device.open_event(changed(event, event="00" * 64))


def test_a_sidecar_in_server_mode_copies_what_an_engine_in_worker_mode_stored_and_back(device):
    flags = ("--memory-size", "4MiB", "--transfer", "dma")
    with tempfile.TemporaryDirectory() as folder, SidecarProcess(folder, *flags) as sidecar:
        settings = {"server": sidecar.socket, "transfer": "dma"}
        with (
            Rig(device, transfer_mode="worker", **settings) as worker,
            Rig(device, transfer_mode="server", **settings) as server,
        ):
            for number, (writer, reader) in enumerate([(worker, server), (server, worker)]):
                prompt = tokens_of(number, 4)
                assert writer.store(prompt).tokens == len(prompt)
                assert reader.restore(prompt).tokens_by_tier == {"memory": len(prompt)}
            assert [engine["shares_memory"] for engine in sidecar.status()["engines"]] == [False, True]
