"""How `auto` ranks kernels on an accelerator. Their timings are injected."""

import dataclasses

import pytest

from kvhal.hal import Copier, CopyPlan, DeviceError, Direction, Pages, PageTable, registry, tuning
from kvhal_backends.sim import SimDevice
from kvhal_kernels.reference import TorchKernel

KIB = 1 << 10


class Engine(TorchKernel):
    name, priority = "engine", 2


class Cores(TorchKernel):
    name, priority = "cores", 1


def engine_pays_for_each_run(name, plan):
    """Level with the cores at 32 KiB going to the device, and at 8 KiB coming back."""
    level_bytes = 32 * KIB if plan.direction is Direction.TO_DEVICE else 8 * KIB
    return {"engine": 1.05 * level_bytes / plan.table.pages[0].run_bytes, "cores": 1, "torch": 3}[name]


@pytest.fixture(autouse=True)
def kinds(monkeypatch):
    kinds = {"engine": Engine, "cores": Cores, "torch": TorchKernel}
    monkeypatch.setattr(registry, "kernels", lambda: kinds)
    monkeypatch.setattr(tuning, "_LAYERS", 2)
    return kinds


@pytest.fixture
def inject(monkeypatch):
    """Returns the names of the kernels that get timed."""

    def inject(seconds):
        timed = []

        def fake(kernel, plan, stream):
            timed.append(kernel.name)
            return seconds(kernel.name, plan)

        monkeypatch.setattr(tuning, "_seconds", fake)
        return timed

    return inject


@pytest.fixture
def card(sim):
    sim.info = dataclasses.replace(sim.info, physical=True)
    return sim


def choice(copier, run_bytes, direction=Direction.TO_DEVICE, repeat=1):
    device, block_bytes = copier.device, repeat * run_bytes
    pages = Pages(device.allocate(2 * block_bytes), 0, 2, run_bytes, run_bytes, repeat, 2 * run_bytes)
    plan = CopyPlan(direction, PageTable([pages]), [0], device.allocate_host(block_bytes))
    return copier.kernel_for(plan).name


def test_the_choice_follows_the_size_of_a_run_and_the_direction(card, inject):
    inject(engine_pays_for_each_run)
    copier, sizes = Copier(card), (1, 8 * KIB, 15 * KIB, 18 * KIB, 4096 * KIB)
    assert [choice(copier, size) for size in sizes] == [*["cores"] * 3, *["engine"] * 2]
    assert [choice(copier, size, Direction.TO_HOST) for size in sizes] == ["cores", *["engine"] * 4]
    assert choice(copier, 2 * KIB, repeat=64) == "cores"


def test_a_device_is_measured_once_and_only_for_auto(card, inject):
    timed = inject(engine_pays_for_each_run)
    assert (choice(Copier(card, "torch"), KIB), timed) == ("torch", [])
    for _ in range(2):
        Copier(card)
    assert len(timed) == 3 * len(Direction) * len(tuning.RUN_BYTES)


def test_neither_a_cpu_nor_a_fake_is_measured(cpu, inject, monkeypatch):
    monkeypatch.setattr(cpu, "loaded_kernels", {})
    timed = inject(engine_pays_for_each_run)
    assert ([choice(Copier(device), KIB) for device in (cpu, SimDevice())], timed) == (["engine"] * 2, [])


def test_a_kernel_that_fails_while_it_is_timed_comes_last(card, inject, caplog):
    def seconds(name, plan):
        if name == "cores" and plan.table.pages[0].run_bytes > 8 * KIB:
            raise DeviceError("out of registers")
        return engine_pays_for_each_run(name, plan)

    inject(seconds)
    assert choice(Copier(card), KIB) == "torch"
    assert caplog.messages == ["The cores kernel failed while it was timed: out of registers"]


def test_with_no_room_to_measure_the_order_of_priority_holds(card, monkeypatch, caplog):
    monkeypatch.setattr(tuning, "_LAYERS", 1 << 20)
    assert choice(Copier(card), KIB) == "engine"
    assert "were not timed" in caplog.text


def test_a_wanted_kernel_comes_first_and_an_unwanted_one_never(card, inject, monkeypatch):
    timed = inject(engine_pays_for_each_run)
    monkeypatch.setattr(Engine, "wanted", True)
    monkeypatch.setattr(Cores, "wanted", False)
    assert (choice(Copier(card), KIB), choice(Copier(card, "cores"), KIB)) == ("engine", "cores")
    assert set(timed) == {"engine", "torch"}


def test_real_copies_are_timed_but_not_those_that_a_kernel_refuses(card):
    picky = Cores(card)
    picky.refusal = lambda plan: "too short" if plan.table.pages[0].run_bytes < 8 * KIB else None
    timings = tuning.measure(card, [Engine(card), picky])
    assert set(timings[Direction.TO_HOST, 2 * KIB]) == {"engine"}
    assert set(timings[Direction.TO_HOST, 8 * KIB]) == {"engine", "cores"}
    assert min(seconds for taken in timings.values() for seconds in taken.values()) > 0
