"""The other process of the IPC tests. It answers each line of its input with a line of JSON."""

import os
import sys

import msgspec

from kvhal.hal import open_device
from tests.fakes import switched

DATA = bytes(range(256)) * 20


def fail():
    raise RuntimeError("the exporter's work failed")


def answer(value=None):
    print(msgspec.json.encode(value).decode(), flush=True)
    sys.stdin.readline()


def main():
    device = open_device(os.environ["FAKE_PLATFORM"])
    stream, event = device.create_stream(), device.create_event(shareable=True)
    memory, host = device.allocate(len(DATA), shareable=True), device.allocate_host(len(DATA))
    host.view[:] = DATA
    answer((device.export_memory(memory[100:]), device.export_event(event)))
    stream.copy(memory, host.tensor)
    stream.record(event)
    answer()
    stream.submit(fail)
    stream.record(event)
    answer()
    stream.record(event)
    answer()
    stream.synchronize(30)
    with switched(hold=1):
        stream.record(event)
        answer()


if __name__ == "__main__":
    main()
