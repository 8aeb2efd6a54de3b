"""Memory and events shared between two processes. Each process takes each side in turn."""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from kvhal.conformance.assertions import describe, raises, require, require_same
from kvhal.conformance.check import Context, check
from kvhal.conformance.peer import Channel, Request
from kvhal.hal import EventHandle, Feature, MemoryHandle, open_device

Side = Callable[[Context, Channel], None]

_BYTES = 70_001
_WINDOW = slice(4_099, 60_002)
_ROUNDS = 2
_BUSY_S = 0.1  # Long enough for the other process to be scheduled and act.


@check(Feature.MEMORY_IPC, probed=True)
def both_processes_see_the_same_bytes(ctx: Context) -> None:
    _each_way(ctx, _export_memory, _open_memory)


@check(Feature.EVENT_IPC, probed=True)
def an_opened_event_follows_every_record(ctx: Context) -> None:
    _each_way(ctx, _export_event, _open_event)


@check(Feature.MEMORY_IPC, Feature.EVENT_IPC)
def a_stream_waits_for_another_process(ctx: Context) -> None:
    _each_way(ctx, _produce, _consume)


def _each_way(ctx: Context, exporter: Side, importer: Side) -> None:
    for here, there in ((exporter, importer), (importer, exporter)):
        ctx.peer.converse(ctx.device, ctx.timeout_s, partial(here, ctx), there.__name__)


def _export_memory(ctx: Context, channel: Channel) -> None:
    expected = bytearray(ctx.random.randbytes(_BYTES))
    ctx.memory(bytes(512), shareable=True)  # So that a caching allocator hands out the next from mid-segment.
    memory = ctx.memory(bytes(expected), shareable=True)
    channel.send(ctx.device.export_memory(memory[_WINDOW]))
    require_same("the memory as the importer read it", channel.receive(bytes), expected[_WINDOW])
    expected[_WINDOW] = channel.receive(bytes)
    require_same("the exported memory after the importer wrote to it", ctx.read(memory), expected)


def _open_memory(ctx: Context, channel: Channel) -> None:
    memory = ctx.device.open_memory(channel.receive(MemoryHandle))
    require(ctx.device.owns(memory), f"the opened memory is on {memory.device}")
    channel.send(ctx.read(memory))
    ctx.write(memory, data := ctx.random.randbytes(memory.nbytes))
    del memory
    channel.send(data)


def _export_event(ctx: Context, channel: Channel) -> None:
    event, stream = ctx.device.create_event(shareable=True), ctx.stream()
    channel.send(ctx.device.export_event(event))
    channel.pause()
    source, landed = ctx.memory(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    for _ in range(_ROUNDS):
        landed.view[:] = bytes(_BYTES)
        ctx.occupy(stream, _BUSY_S)
        stream.copy(landed.tensor, source)
        stream.record(event)
        channel.send()
        channel.pause()
        require_same("a copy that the importer's wait took for complete", bytes(landed.view), data)


def _open_event(ctx: Context, channel: Channel) -> None:
    event = ctx.device.open_event(channel.receive(EventHandle))
    with raises(ValueError, "recording an opened event"):
        ctx.stream().record(event)
    channel.send()
    for _ in range(_ROUNDS):
        channel.pause()
        event.wait(ctx.timeout_s)
        require(event.done(), "an opened event is not done after a wait for it returned")
        channel.send()


def _produce(ctx: Context, channel: Channel) -> None:
    memory, event = ctx.memory(bytes(_BYTES), shareable=True), ctx.device.create_event(shareable=True)
    channel.send(ctx.device.export_memory(memory))
    channel.send(ctx.device.export_event(event))
    channel.pause()
    stream = ctx.stream()
    for _ in range(_ROUNDS):
        source = ctx.host(data := ctx.random.randbytes(_BYTES))
        ctx.occupy(stream, _BUSY_S)
        stream.copy(memory, source.tensor)
        stream.record(event)
        channel.send()
        require_same("what a stream read after waiting for the exporter", channel.receive(bytes), data)


def _consume(ctx: Context, channel: Channel) -> None:
    memory = ctx.device.open_memory(channel.receive(MemoryHandle))
    event = ctx.device.open_event(channel.receive(EventHandle))
    stream, seen = ctx.stream(), ctx.blank_host(_BYTES)
    channel.send()
    for _ in range(_ROUNDS):
        channel.pause()
        stream.wait(event)
        stream.copy(seen.tensor, memory)
        stream.synchronize(ctx.timeout_s)
        channel.send(bytes(seen.view))


def serve(descriptor: int) -> None:
    """The peer's main loop. It ends when the suite's process closes the channel, or dies."""
    sides = (_export_memory, _open_memory, _export_event, _open_event, _produce, _consume)
    by_name = {side.__name__: side for side in sides}
    with closing(Channel(socket.socket(fileno=descriptor))) as channel, suppress(ConnectionError):
        while True:
            request = channel.receive(Request)
            try:
                device = open_device(request.platform, request.index)
                channel.send()
                with closing(Context(device, request.timeout_s, request.side)) as ctx:
                    by_name[request.side](ctx, channel)
            except Exception as error:  # noqa: BLE001 - the suite's process reports it
                channel.send(error=describe(error))
                return
            channel.send()
