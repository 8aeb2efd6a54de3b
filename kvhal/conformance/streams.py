"""The order in which queued work runs."""

import weakref
from functools import partial

from kvhal.conformance.assertions import require_same
from kvhal.conformance.check import Context, check, in_thread
from kvhal.hal import Stream

_BYTES = 65_537


@check(probed=True)
def work_runs_apart_from_the_caller(ctx: Context) -> None:
    memory, host = ctx.memory(bytes(_BYTES)), ctx.blank_host(_BYTES)
    for stream in ctx.busy_streams("queued work had always ended by the time the caller got control back"):
        stream.copy(memory, host.tensor)
        stream.copy(host.tensor, memory)
        (other := ctx.stream()).wait(stream.record())
        if not other.record().done():
            break


@check()
def work_runs_in_the_order_queued(ctx: Context) -> None:
    for high_priority in (False, True):
        _pass_through_one_buffer(ctx, ctx.stream(high_priority=high_priority))


@check(probed=True)
def a_stream_waits_for_another(ctx: Context) -> None:
    _hand_over(ctx, ctx.stream(), ctx.stream())


@check()
def waits_pass_through_an_idle_stream(ctx: Context) -> None:
    _hand_over(ctx, ctx.stream(), ctx.stream(), ctx.stream())


@check()
def a_stream_waits_for_the_current_one(ctx: Context) -> None:
    _hand_over(ctx, ctx.device.current_stream(), ctx.stream())


@check()
def the_current_stream_waits_for_another(ctx: Context) -> None:
    _hand_over(ctx, ctx.stream(), ctx.device.current_stream())


@check()
def the_current_stream_is_one_stream(ctx: Context) -> None:
    source, target = ctx.host(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    memory, current = ctx.memory(bytes(_BYTES)), ctx.device.current_stream
    ctx.occupy(current())
    current().copy(memory, source.tensor)
    current().copy(target.tensor, memory)
    current().synchronize(ctx.timeout_s)
    require_same("copies queued through separate calls of current_stream", bytes(target.view), data)


@check()
def submitted_torch_operations_are_ordered(ctx: Context) -> None:
    first, second = ctx.host(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    source, memory, stream = ctx.memory(bytes(_BYTES)), ctx.memory(bytes(_BYTES)), ctx.stream()
    ctx.occupy(stream)
    stream.copy(source, first.tensor)
    stream.submit(lambda: second.tensor.copy_(source, non_blocking=True))
    stream.copy(memory, second.tensor)
    stream.synchronize(ctx.timeout_s)
    require_same("the end of a chain of copies", ctx.read(memory), data)


@check()
def queued_work_is_kept_alive(ctx: Context) -> None:
    memory, host = ctx.memory(bytes(_BYTES)), ctx.blank_host(_BYTES)
    for stream in ctx.busy_streams("a stream let go of work that had not ended, or never had any pending"):
        source = host.tensor[:]
        alive = weakref.ref(source)
        stream.submit(partial(memory.copy_, source, non_blocking=True))
        del source
        event = stream.record()
        if alive() is not None and not event.done():
            break


@check()
def closing_a_stream_cancels_nothing(ctx: Context) -> None:
    memory, host = ctx.memory(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    with ctx.device.create_stream() as stream:
        ctx.occupy(stream)
        stream.copy(host.tensor, memory)
        event = stream.record()
    del stream
    event.wait(ctx.timeout_s)
    require_same("a copy queued before the close", bytes(host.view), data)


@check()
def threads_use_their_own_streams_at_once(ctx: Context) -> None:
    for thread in [in_thread(lambda: _pass_through_one_buffer(ctx, ctx.stream())) for _ in range(3)]:
        thread.result(2 * ctx.timeout_s)


def _pass_through_one_buffer(ctx: Context, stream: Stream) -> None:
    """Each piece arrives only if it is read after its own write and before the next one's."""
    piece, pieces = 1021, 8
    source, target = ctx.host(data := ctx.random.randbytes(piece * pieces)), ctx.blank_host(piece * pieces)
    memory = ctx.memory(bytes(piece))
    ctx.occupy(stream)
    for start in range(0, len(data), piece):
        stream.copy(memory, source.tensor[start : start + piece])
        stream.copy(target.tensor[start : start + piece], memory)
    stream.synchronize(ctx.timeout_s)
    require_same("what passed through one buffer", bytes(target.view), data)


def _hand_over(ctx: Context, writer: Stream, *waiters: Stream) -> None:
    source, target = ctx.host(data := ctx.random.randbytes(_BYTES)), ctx.blank_host(_BYTES)
    memory, last = ctx.memory(bytes(_BYTES)), writer
    ctx.occupy(writer)
    writer.copy(memory, source.tensor)
    for waiter in waiters:
        waiter.wait(last.record())
        last = waiter
    last.copy(target.tensor, memory)
    last.synchronize(ctx.timeout_s)
    seen = bytes(target.view)
    writer.synchronize(ctx.timeout_s)
    require_same("what a stream read after its wait", seen, data)
