import threading

import pytest
import torch

from kvhal.hal import DeviceError, OutOfMemoryError, WaitTimeoutError, device_of
from kvhal_backends.sim import SimDevice


@pytest.mark.parametrize("waits", [True, False])
def test_bytes_are_right_with_the_wait_and_wrong_without_it_for_every_seed(waits):
    for seed in range(100):
        sim = SimDevice(seed=seed)
        memory, seen = sim.allocate(4), torch.zeros(4, dtype=torch.uint8)
        writer, reader = sim.create_stream(), sim.create_stream()
        writer.copy(memory, torch.ones(4, dtype=torch.uint8))
        written = writer.record()
        if waits:
            reader.wait(written)
        reader.copy(seen, memory)
        reader.synchronize(60)
        assert (seen.tolist() == [1] * 4) is waits


def interleaving(seed):
    sim, order = SimDevice(seed=seed), []
    joiner = sim.create_stream()
    for name in "abc":
        stream = sim.create_stream()
        for number in range(4):
            stream.submit(lambda step=f"{name}{number}": order.append(step))
        joiner.wait(stream.record())
    joiner.synchronize(60)
    return tuple(order)


def test_the_order_is_seeded_and_keeps_each_streams_own():
    orders = [interleaving(seed) for seed in range(20)]
    assert orders == [interleaving(seed) for seed in range(20)]
    assert len(set(orders)) > 10
    for order in orders:
        assert sorted(order, key=lambda step: step[0]) == [f"{name}{n}" for name in "abc" for n in range(4)]


@pytest.mark.parametrize("seed", range(5))
def test_polling_alone_ends_but_never_at_once(seed):
    event = SimDevice(seed=seed).create_stream().record()
    polls = [event.done() for _ in range(4)]
    assert (polls[0], polls[-1]) == (False, True)


def test_injected_failures_are_counted_and_spare_the_current_stream(sim):
    ran, stream = [], sim.create_stream()
    sim.faults.failing_work = 2
    sim.current_stream().submit(lambda: ran.append("current"))
    sim.current_stream().synchronize(60)
    for _ in range(2):
        stream.submit(lambda: ran.append("failed"))
        with pytest.raises(DeviceError, match="injected fault"):
            stream.synchronize(60)
    stream.submit(lambda: ran.append("recovered"))
    stream.synchronize(60)
    assert ran == ["current", "recovered"]


def test_a_stall_holds_all_work_until_it_ends(sim):
    ran, stream = [], sim.create_stream()
    stream.submit(lambda: ran.append(1))
    event = stream.record()
    waiter = threading.Thread(target=event.wait, args=(60,))
    with sim.stalled():
        waiter.start()
        with pytest.raises(WaitTimeoutError):
            event.wait(0.02)
        assert not any(event.done() for _ in range(10))
        assert ran == []
    waiter.join(60)
    assert ran == [1]


def test_its_memory_is_its_own_and_is_accounted(sim, cpu):
    total, memory = sim.free_memory_bytes(), sim.allocate(1000)
    view = memory[10:].view(torch.int16)
    assert (device_of(view), device_of(torch.zeros(1))) == (sim, cpu)
    assert not SimDevice().owns(view)
    del memory
    with pytest.raises(OutOfMemoryError, match=f"{total - 1000} are free"):
        sim.allocate(total)
    del view
    assert sim.free_memory_bytes() == total
