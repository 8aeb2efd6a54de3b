import logging

import pytest

from kvhal.hal import (
    Copier,
    CopyPlan,
    DeviceError,
    Direction,
    HalError,
    Pages,
    PageTable,
    State,
    UnavailableError,
    load_kernel,
    registry,
)
from kvhal_backends.sim import SimDevice
from kvhal_kernels.reference import TorchKernel


class Fast(TorchKernel):
    name = "fast"


class Unbuilt(Fast):
    def __init__(self, device):
        raise UnavailableError("it was not compiled")


class Crashing(Fast):
    def launch(self, plan, stream):
        raise OSError("illegal instruction")


class Straying(Fast):
    def launch(self, plan, stream):
        super().launch(plan, stream)
        stream.submit(lambda: plan.host.tensor[20_000].add_(1))


class Picky(Fast):
    def refusal(self, plan):
        return "its runs are too short" if plan.table.block_bytes < 64 else None


class Idle(Fast):
    def refusal(self, plan):
        return "never"


class Foreign(Fast):
    @classmethod
    def serves(cls, device):
        return False


class Confused(Fast):
    @classmethod
    def serves(cls, device):
        raise KeyError("arch")


UNUSABLE = [
    (Unbuilt, State.ABSENT, "it was not compiled"),
    (Idle, State.ABSENT, "refuses every plan"),
    (Crashing, State.BROKEN, "illegal instruction"),
    (Straying, State.BROKEN, "gather leaves wrong bytes"),
    (Confused, State.BROKEN, "arch"),
    (HalError("fast did not load"), State.BROKEN, "did not load"),
]


@pytest.fixture
def install(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "kvhal")
    return lambda kind: monkeypatch.setattr(registry, "kernels", lambda: {"fast": kind, "torch": TorchKernel})


def gather(device, block_bytes=16):
    memory = device.allocate(2 * block_bytes)
    device.current_stream().submit(lambda: memory.fill_(7))
    device.current_stream().synchronize(60)
    table = PageTable(Pages.of(memory.view(2, block_bytes)))
    return CopyPlan(Direction.TO_HOST, table, [1], device.allocate_host(block_bytes))


def test_auto_takes_the_first_kernel_that_works(sim, install, caplog):
    install(Fast)
    copier, plan = Copier(sim), gather(sim)
    copier.copy(plan, sim.create_stream()).wait(60)
    assert (copier.kernel_for(plan).name, bytes(plan.host.view), caplog.messages) == ("fast", b"\7" * 16, [])


@pytest.mark.parametrize(("kind", "state", "reason"), UNUSABLE)
def test_auto_falls_back_with_one_logged_reason(sim, install, caplog, kind, state, reason):
    install(kind)
    copier, plan = Copier(sim), gather(sim)
    for _ in range(2):
        copier.copy(plan, sim.create_stream()).wait(60)
    assert (copier.kernel_for(plan).name, bytes(plan.host.view)) == ("torch", b"\7" * 16)
    [record] = caplog.records
    assert reason in record.getMessage()
    assert record.levelno == (logging.WARNING if state is State.BROKEN else logging.INFO)


@pytest.mark.parametrize(
    ("kind", "state", "reason"), [*UNUSABLE, (Foreign, State.ABSENT, "none for the sim")]
)
def test_a_kernel_asked_for_by_name_fails_loudly(sim, install, kind, state, reason):
    install(kind)
    with pytest.raises(UnavailableError, match=f"fast kernel is {state.value} on sim:0: .*{reason}.*auto"):
        Copier(sim, "fast")


def test_a_reference_that_does_not_run_is_refused_at_once(sim, install, monkeypatch):
    install(Fast)
    monkeypatch.setattr(TorchKernel, "launch", Crashing.launch)
    with pytest.raises(UnavailableError, match="the torch kernel is broken on sim:0: illegal instruction"):
        Copier(sim)


def test_a_kernel_that_passed_is_used_where_the_reference_is_broken(sim, install, monkeypatch, caplog):
    install(type("Sound", (Fast,), {"launch": TorchKernel.launch}))
    monkeypatch.setattr(TorchKernel, "launch", Crashing.launch)
    copier, plan = Copier(sim), gather(sim)
    copier.copy(plan, sim.create_stream()).wait(60)
    assert (copier.kernel_for(plan).name, bytes(plan.host.view)) == ("fast", b"\7" * 16)
    assert caplog.messages == ["The torch kernel is broken: illegal instruction"]


@pytest.mark.parametrize(("first", "state"), [(Unbuilt, State.WORKS), (Crashing, State.BROKEN)])
def test_a_name_passes_to_the_next_kernel_only_from_an_absent_one(sim, monkeypatch, first, state):
    monkeypatch.setattr(registry, "kernels", lambda: {"first": first, "second": Fast})
    kernel, capability = load_kernel(sim, "fast")
    assert (capability.state, type(kernel)) == (state, Fast if state is State.WORKS else type(None))
    assert capability.reason in ("it was not compiled", "illegal instruction")


def test_a_kernel_for_another_platform_is_passed_over_in_silence(sim, install, caplog):
    install(Foreign)
    assert (Copier(sim).kernel_for(gather(sim)).name, caplog.messages) == ("torch", [])


def test_an_unknown_kernel_is_refused_with_the_known_ones(sim, install):
    install(Fast)
    with pytest.raises(UnavailableError, match="no kernel 'fats'; use one of auto, fast, torch"):
        Copier(sim, "fats")


def test_a_refused_plan_falls_back_on_auto_and_fails_by_name(sim, install, caplog):
    install(Picky)
    copier, short = Copier(sim), gather(sim)
    assert [copier.kernel_for(plan).name for plan in (short, gather(sim, 64), short)] == [
        "torch",
        "fast",
        "torch",
    ]
    assert caplog.messages == ["Using torch, as the fast kernel refuses a plan: its runs are too short"]
    with pytest.raises(UnavailableError, match="its runs are too short"):
        Copier(sim, "fast").copy(short, sim.create_stream())


def test_a_kernel_is_checked_once_for_each_device(sim, install):
    install(Fast)
    assert (
        load_kernel(sim, "fast")[0] is load_kernel(sim, "fast")[0] is not load_kernel(SimDevice(), "fast")[0]
    )


def test_a_launch_that_fails_half_way_surfaces_behind_what_it_queued(sim, install, monkeypatch):
    install(Fast)
    copier, plan = Copier(sim), gather(sim)

    def launch(plan, stream):
        TorchKernel(sim).launch(plan, stream)
        raise OSError("the queue is full")

    monkeypatch.setattr(copier.kernel_for(plan), "launch", launch)
    event = copier.copy(plan, sim.create_stream())
    with pytest.raises(DeviceError, match="the queue is full"):
        event.wait(60)
    assert bytes(plan.host.view) == b"\7" * 16


def test_streams_pages_and_host_memory_must_be_usable_on_the_device(sim, cpu):
    copier, plan, stream = Copier(sim, "torch"), gather(sim), sim.create_stream()
    with pytest.raises(ValueError, match="the stream is on cpu:0"):
        copier.copy(plan, cpu.current_stream())
    mixed = PageTable([*plan.table.pages, *gather(cpu).table.pages])
    with pytest.raises(ValueError, match="not in the memory of sim:0"):
        copier.copy(CopyPlan(Direction.TO_HOST, mixed, [0], sim.allocate_host(32)), stream)
    plan.host.close()
    with pytest.raises(ValueError, match="was closed"):
        copier.copy(plan, stream)
    assert not stream.steps
