"""The order in which queued work runs."""

import weakref
from functools import partial

from kvhal.conformance.check import check, require_same
from kvhal.conformance.rig import Rig, in_thread
from kvhal.hal import Stream

_BYTES = 65_537


@check(probed=True)
def work_runs_apart_from_the_caller(rig: Rig) -> None:
    memory, host = rig.memory(bytes(_BYTES)), rig.blank_host(_BYTES)
    for stream in rig.busy_streams("queued work had always ended by the time the caller got control back"):
        stream.copy(memory, host.tensor)
        stream.copy(host.tensor, memory)
        (other := rig.stream()).wait(stream.record())
        if not other.record().done():
            break


@check()
def work_runs_in_the_order_queued(rig: Rig) -> None:
    for high_priority in (False, True):
        _pass_through_one_buffer(rig, rig.stream(high_priority=high_priority))


@check(probed=True)
def a_stream_waits_for_another(rig: Rig) -> None:
    _hand_over(rig, rig.stream(), rig.stream())


@check()
def waits_pass_through_an_idle_stream(rig: Rig) -> None:
    _hand_over(rig, rig.stream(), rig.stream(), rig.stream())


@check()
def a_stream_waits_for_the_current_one(rig: Rig) -> None:
    _hand_over(rig, rig.device.current_stream(), rig.stream())


@check()
def the_current_stream_waits_for_another(rig: Rig) -> None:
    _hand_over(rig, rig.stream(), rig.device.current_stream())


@check()
def the_current_stream_is_one_stream(rig: Rig) -> None:
    source, target = rig.host(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    memory, current = rig.memory(bytes(_BYTES)), rig.device.current_stream
    rig.occupy(current())
    current().copy(memory, source.tensor)
    current().copy(target.tensor, memory)
    current().synchronize(rig.timeout_s)
    require_same("copies queued through separate calls of current_stream", bytes(target.view), data)


@check()
def submitted_torch_operations_are_ordered(rig: Rig) -> None:
    first, second = rig.host(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    source, memory, stream = rig.memory(bytes(_BYTES)), rig.memory(bytes(_BYTES)), rig.stream()
    rig.occupy(stream)
    stream.copy(source, first.tensor)
    stream.submit(lambda: second.tensor.copy_(source, non_blocking=True))
    stream.copy(memory, second.tensor)
    stream.synchronize(rig.timeout_s)
    require_same("the end of a chain of copies", rig.read(memory), data)


@check()
def queued_work_is_kept_alive(rig: Rig) -> None:
    memory, host = rig.memory(bytes(_BYTES)), rig.blank_host(_BYTES)
    for stream in rig.busy_streams("a stream let go of work that had not ended, or never had any pending"):
        source = host.tensor[:]
        alive = weakref.ref(source)
        stream.submit(partial(memory.copy_, source, non_blocking=True))
        del source
        event = stream.record()
        if alive() is not None and not event.done():
            break


@check()
def closing_a_stream_cancels_nothing(rig: Rig) -> None:
    memory, host = rig.memory(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    with rig.device.create_stream() as stream:
        rig.occupy(stream)
        stream.copy(host.tensor, memory)
        event = stream.record()
    del stream
    event.wait(rig.timeout_s)
    require_same("a copy queued before the close", bytes(host.view), data)


@check()
def threads_use_their_own_streams_at_once(rig: Rig) -> None:
    for thread in [in_thread(lambda: _pass_through_one_buffer(rig, rig.stream())) for _ in range(3)]:
        thread.result(2 * rig.timeout_s)


def _pass_through_one_buffer(rig: Rig, stream: Stream) -> None:
    """Each piece arrives only if it is read after its own write and before the next one's."""
    piece, pieces = 1021, 8
    source, target = rig.host(data := rig.random.randbytes(piece * pieces)), rig.blank_host(piece * pieces)
    memory = rig.memory(bytes(piece))
    rig.occupy(stream)
    for start in range(0, len(data), piece):
        stream.copy(memory, source.tensor[start : start + piece])
        stream.copy(target.tensor[start : start + piece], memory)
    stream.synchronize(rig.timeout_s)
    require_same("what passed through one buffer", bytes(target.view), data)


def _hand_over(rig: Rig, writer: Stream, *waiters: Stream) -> None:
    source, target = rig.host(data := rig.random.randbytes(_BYTES)), rig.blank_host(_BYTES)
    memory, last = rig.memory(bytes(_BYTES)), writer
    rig.occupy(writer)
    writer.copy(memory, source.tensor)
    for waiter in waiters:
        waiter.wait(last.record())
        last = waiter
    last.copy(target.tensor, memory)
    last.synchronize(rig.timeout_s)
    seen = bytes(target.view)
    writer.synchronize(rig.timeout_s)
    require_same("what a stream read after its wait", seen, data)
