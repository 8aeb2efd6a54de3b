"""Paged copies on a fake, and how many calls they take."""

import dataclasses
import random

from kvhal_kernels.dma import DmaKernel
from tests.fakes import counted, switched
from tests.kernels.harness import check, plan_of
from tests.kernels.model import Case, Part


def layers(count, blocks, *, slots=1, run_bytes=64, to_host=True):
    """Equal layers. No two of the blocks are neighbours, and no two of the slots."""
    layer_bytes, pitch = 2 * blocks * run_bytes, count * blocks // slots * run_bytes + 64
    parts = [Part(layer * layer_bytes, 2 * blocks, run_bytes, run_bytes) for layer in range(count)]
    ids = random.Random(0).sample(range(0, 2 * blocks, 2), blocks)
    return Case(to_host, parts, ids, range(0, slots * pitch, pitch), count * layer_bytes, slots * pitch)


def calls_for(copier, case):
    """The launches and the driver's copies for one plan. Queueing it must wait for nothing."""
    device = copier.device
    check(case, device, copier.copy)
    plan, stream = plan_of(case, device), device.create_stream()
    names = ("launch", "copy_calls", "blocking_waits", "pinned_bytes")
    before = [counted(name) for name in names]
    with switched(hold=1):  # No stream runs, the compute stream included: a wait for any would never end.
        event = copier.copy(plan, stream)
        assert not event.done()
    event.wait(30)
    launches, copies, waits, pinned = (counted(name) - was for name, was in zip(names, before, strict=True))
    assert waits == 0
    assert pinned <= 0
    return launches, copies


def assert_copies_one_by_one(device, reason):
    kernel = DmaKernel(device)
    for to_host in (True, False):
        before = counted("copy_calls")
        check(layers(3, 4, to_host=to_host), device, kernel.launch)
        assert counted("copy_calls") - before == 3 * 4 + 2  # The check itself fills and reads the device.
    assert kernel.describe().startswith("a loop of")
    assert reason in kernel.describe()


def assert_uses_the_devices_address_of_host_memory(kernel):
    """The fakes give both sides one address, so another buffer stands for the device's view."""
    case, device = layers(2, 2), kernel.device
    plan, seen, stream = plan_of(case, device), device.allocate_host(case.host_bytes), device.create_stream()
    plan.host.segments = (dataclasses.replace(plan.host.segments[0], device_address=seen.address),)
    kernel.launch(plan, stream)
    stream.synchronize(30)
    assert (seen.tensor.any(), plan.host.tensor.any()) == (True, False)
