"""Memory and events shared between two processes. Each process takes each side in turn."""

from kvhal.conformance.check import check, raises, require, require_same
from kvhal.conformance.peer import Link, Side, answer
from kvhal.conformance.rig import Rig
from kvhal.hal import EventHandle, Feature, MemoryHandle

_BYTES = 70_001
_WINDOW = slice(4_099, 60_002)
_ROUNDS = 2
_BUSY_S = 0.1  # Long enough for the other process to be scheduled and act.


@check(Feature.MEMORY_IPC, probed=True)
def both_processes_see_the_same_bytes(rig: Rig) -> None:
    _each_way(rig, _export_memory, _open_memory)


@check(Feature.EVENT_IPC, probed=True)
def an_opened_event_follows_every_record(rig: Rig) -> None:
    _each_way(rig, _export_event, _open_event)


@check(Feature.MEMORY_IPC, Feature.EVENT_IPC)
def a_stream_waits_for_another_process(rig: Rig) -> None:
    _each_way(rig, _produce, _consume)


def _each_way(rig: Rig, exporter: Side, importer: Side) -> None:
    rig.peer.converse(rig, exporter, importer)
    rig.peer.converse(rig, importer, exporter)


def _export_memory(rig: Rig, link: Link) -> None:
    expected = bytearray(rig.random.randbytes(_BYTES))
    rig.memory(bytes(512), shareable=True)  # So that a caching allocator hands out the next from mid-segment.
    memory = rig.memory(bytes(expected), shareable=True)
    link.send(rig.device.export_memory(memory[_WINDOW]))
    require_same("the memory as the importer read it", link.receive(bytes), expected[_WINDOW])
    expected[_WINDOW] = link.receive(bytes)
    require_same("the exported memory after the importer wrote to it", rig.read(memory), expected)


def _open_memory(rig: Rig, link: Link) -> None:
    memory = rig.device.open_memory(link.receive(MemoryHandle))
    require(rig.device.owns(memory), f"the opened memory is on {memory.device}")
    link.send(rig.read(memory))
    rig.write(memory, data := rig.random.randbytes(memory.nbytes))
    del memory
    link.send(data)


def _export_event(rig: Rig, link: Link) -> None:
    event, stream = rig.device.create_event(shareable=True), rig.stream()
    link.send(rig.device.export_event(event))
    link.pause()
    source, landed = rig.memory(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    for _ in range(_ROUNDS):
        landed.view[:] = bytes(_BYTES)
        rig.occupy(stream, _BUSY_S)
        stream.copy(landed.tensor, source)
        stream.record(event)
        link.send()
        link.pause()
        require_same("a copy that the importer's wait took for complete", bytes(landed.view), data)


def _open_event(rig: Rig, link: Link) -> None:
    event = rig.device.open_event(link.receive(EventHandle))
    with raises(ValueError, "recording an opened event"):
        rig.stream().record(event)
    link.send()
    for _ in range(_ROUNDS):
        link.pause()
        event.wait(rig.timeout_s)
        require(event.done(), "an opened event is not done after a wait for it returned")
        link.send()


def _produce(rig: Rig, link: Link) -> None:
    memory, event = rig.memory(bytes(_BYTES), shareable=True), rig.device.create_event(shareable=True)
    link.send(rig.device.export_memory(memory))
    link.send(rig.device.export_event(event))
    link.pause()
    stream = rig.stream()
    for _ in range(_ROUNDS):
        source = rig.host(data := rig.random.randbytes(_BYTES))
        rig.occupy(stream, _BUSY_S)
        stream.copy(memory, source.tensor)
        stream.record(event)
        link.send()
        require_same("what a stream read after waiting for the exporter", link.receive(bytes), data)


def _consume(rig: Rig, link: Link) -> None:
    memory = rig.device.open_memory(link.receive(MemoryHandle))
    event = rig.device.open_event(link.receive(EventHandle))
    stream, seen = rig.stream(), rig.blank_host(_BYTES)
    link.send()
    for _ in range(_ROUNDS):
        link.pause()
        stream.wait(event)
        stream.copy(seen.tensor, memory)
        stream.synchronize(rig.timeout_s)
        link.send(bytes(seen.view))


def serve(descriptor: int) -> None:
    sides = (_export_memory, _open_memory, _export_event, _open_event, _produce, _consume)
    answer(descriptor, {side.__name__: side for side in sides})
