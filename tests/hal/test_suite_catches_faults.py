"""Devices and kernels that are wrong on purpose. Between them they fail every check of the suite."""

import dataclasses
import sys
import threading
from contextlib import closing

import pytest
import torch

from kvhal.conformance import Outcome, Suite, cases, peer
from kvhal.conformance.assertions import CheckError
from kvhal.hal import SKIP, Capability, CopyPlan, Device, Feature, State, Stream
from kvhal_backends import sim as sim_module
from kvhal_backends.cpu import CpuDevice, InlineStream, StepRunner
from kvhal_backends.host_ipc import SharedSignal
from kvhal_backends.sim import SimDevice, SimEvent, SimStream
from kvhal_kernels.reference import TorchKernel

CASES = {case.check.name: case for case in cases("torch")}
KERNEL_CHECKS = [name for name, case in CASES.items() if case.kernel]


def drop_last_byte(real, stream, target, source):
    real(stream, target.view(torch.uint8)[:-1], source.view(torch.uint8)[:-1])


def jump_the_queue(real, stream, work):
    stream.steps.appendleft(work)


def record_once(real, stream, event):
    if event.mark is None:
        real(stream, event)


def wait_for_whatever_is_latest(real, stream, event):
    class Await(sim_module._Await):
        def __init__(self):
            pass

        mark = property(lambda _: event.mark)

    stream.steps.append(Await())


def drop_work_on_close(real, stream):
    for step in [step for step in stream.steps if callable(step)]:
        stream.steps.remove(step)


def forget_work(real, stream, work):
    real(stream, (lambda: None) if hasattr(work, "args") else work)


def dirty(real, device, size_bytes, **options):
    host = real(device, size_bytes, **options)
    host.view[-1] = 1
    return host


def refuse_to_pin(real, device, address, size_bytes):
    device.faults.total_pin_bytes = 0
    return real(device, address, size_bytes)


def allocate_with_the_vendors_error(real, device, size_bytes, shareable):
    if size_bytes > device.free_memory_bytes():
        raise RuntimeError("out of memory")
    return real(device, size_bytes, shareable)


# The platform, the method replaced and its stand-in (handed the real one); then the checks that must fail.
DEVICE_FAULTS = {
    "no free memory": (
        ("sim", SimDevice, "free_memory_bytes", lambda real, device: 0),
        ["memory.the_device_describes_itself"],
    ),
    "allocations rounded up": (
        (
            "sim",
            SimDevice,
            "_allocate",
            lambda real, device, size, shareable: real(device, size + 1, shareable),
        ),
        ["memory.allocations_are_flat_bytes_on_the_device"],
    ),
    "short copy": (
        ("sim", Stream, "copy", drop_last_byte),
        [
            "memory.bytes_make_the_round_trip",
            "memory.unaligned_copies_touch_nothing_else",
            "memory.copies_stay_on_the_device",
            "memory.ordinary_host_tensors_can_be_copied",
            "memory.copies_cross_pinned_segments",
        ],
    ),
    "dirty host memory": (
        ("sim", Device, "allocate_host", dirty),
        ["memory.host_memory_is_zeroed_and_page_aligned"],
    ),
    "pinning offered but refused": (
        ("sim", SimDevice, "_pin", refuse_to_pin),
        ["memory.copies_cross_pinned_segments", "memory.a_mapping_can_be_pinned_again"],
    ),
    "synchronous streams": (
        ("cpu", CpuDevice, "create_stream", lambda real, device, **_: InlineStream(device)),
        [
            "streams.work_runs_apart_from_the_caller",
            "events.a_wait_times_out_and_cancels_nothing",
            "errors.a_closed_stream_takes_no_work",
        ],
    ),
    "wrong order": (
        ("sim", SimStream, "_submit", jump_the_queue),
        [
            "streams.work_runs_in_the_order_queued",
            "streams.submitted_torch_operations_are_ordered",
            "streams.threads_use_their_own_streams_at_once",
            "errors.nothing_still_runs_when_a_failure_surfaces",
        ],
    ),
    "wait ignored": (
        ("sim", SimStream, "_wait", lambda real, stream, event: None),
        [
            "streams.a_stream_waits_for_another",
            "streams.waits_pass_through_an_idle_stream",
            "streams.a_stream_waits_for_the_current_one",
            "streams.the_current_stream_waits_for_another",
            "errors.a_failure_reaches_a_waiting_stream",
        ],
    ),
    "a new current stream each time": (
        ("sim", SimDevice, "current_stream", lambda real, device: SimStream(device)),
        ["streams.the_current_stream_is_one_stream"],
    ),
    "work not kept alive": (
        ("sim", SimStream, "_submit", forget_work),
        ["streams.queued_work_is_kept_alive"],
    ),
    "close cancels": (
        ("sim", Stream, "close", drop_work_on_close),
        ["streams.closing_a_stream_cancels_nothing"],
    ),
    "never done": (
        ("sim", SimEvent, "done", lambda real, event: False),
        ["events.an_event_never_recorded_is_complete", "events.a_wait_returns_after_the_work"],
    ),
    "done early": (
        ("sim", SimEvent, "done", lambda real, event: True),
        ["events.polling_turns_true_after_the_work"],
    ),
    "wait returns early": (
        ("sim", SimEvent, "_wait", lambda real, event, timeout_s: real(event, 0.001) or True),
        ["events.a_wait_returns_after_the_work"],
    ),
    "time-out ignored": (
        ("sim", SimEvent, "_wait", lambda real, event, timeout_s: real(event, None)),
        ["events.a_wait_times_out_and_cancels_nothing"],
    ),
    "second record ignored": (
        ("sim", SimStream, "_record", record_once),
        ["events.a_new_record_replaces_the_last", "errors.a_stream_and_its_event_recover"],
    ),
    "a wait moves with its event": (
        ("sim", SimStream, "_wait", wait_for_whatever_is_latest),
        ["events.a_stream_wait_keeps_the_record_it_saw"],
    ),
    "milliseconds": (
        ("sim", SimEvent, "_seconds_since", lambda real, end, start: 1000 * real(end, start)),
        ["events.timed_events_measure_seconds"],
    ),
    "errors swallowed": (
        ("sim", StepRunner, "take_error", lambda real, runner: None),
        ["errors.a_failure_surfaces_on_the_next_event_only"],
    ),
    "errors never cleared": (
        ("sim", StepRunner, "take_error", lambda real, runner: runner.error),
        ["errors.a_stream_and_its_event_recover"],
    ),
    "the vendor's own error": (
        ("sim", SimDevice, "_allocate", allocate_with_the_vendors_error),
        ["errors.running_out_of_memory_is_survived"],
    ),
    "a handle without its offset": (
        (
            "cpu",
            CpuDevice,
            "_export_memory",
            lambda real, device, tensor: {**real(device, tensor), "offset": 0},
        ),
        ["ipc.both_processes_see_the_same_bytes"],
    ),
    "an opened event is always complete": (
        ("cpu", SharedSignal, "latest", lambda real, signal: lambda timeout_s: True),
        ["ipc.an_opened_event_follows_every_record", "ipc.a_stream_waits_for_another_process"],
    ),
}


def changed(plan, block_ids):
    return CopyPlan(plan.direction, plan.table, block_ids, plan.host, plan.slot_offsets)


def stray_host_write(launch, plan, stream):
    launch(plan, stream)
    stream.submit(lambda: plan.host.tensor[max(plan.slot_offsets) + plan.slot_bytes].add_(1))


def stray_device_write(launch, plan, stream):
    launch(plan, stream)
    stream.submit(lambda: plan.table.pages[0].memory[-1].add_(1))


def on_its_own_stream(launch, plan, stream):
    launch(plan, own := stream.device.create_stream())
    own.synchronize(60)


def only_if(condition):
    return lambda launch, plan, stream: launch(plan, stream) if condition(plan) else None


KERNEL_FAULTS = {
    "stray write on the host": (stray_host_write, KERNEL_CHECKS),
    "stray write on the device": (stray_device_write, ["copies.dense_blocks"]),
    "blocks in the wrong order": (
        lambda launch, plan, stream: launch(changed(plan, sorted(plan.block_ids)), stream),
        ["copies.dense_blocks", "copies.random_plans"],
    ),
    "skips closed up": (
        lambda launch, plan, stream: launch(changed(plan, sorted(plan.block_ids, key=SKIP.__eq__)), stream),
        ["copies.skipped_blocks_are_left_alone"],
    ),
    "the stream ignored": (on_its_own_stream, ["copies.a_launch_keeps_its_place_in_the_stream"]),
    "aligned addresses only": (
        only_if(lambda plan: plan.table.pages[0].address % 16 == 0),
        ["copies.odd_sizes_and_alignments"],
    ),
    "one batch only": (
        only_if(lambda plan: len(plan.block_ids) * plan.table.pages[0].repeat <= 4096),
        ["copies.more_runs_than_one_driver_batch"],
    ),
    "one segment only": (
        only_if(lambda plan: len(plan.host.segments) == 1),
        ["copies.slots_cross_pinned_segments", "copies.pageable_host_memory"],
    ),
}


def run(device, names, timeout_s=60):
    with Suite(device, timeout_s) as suite:
        return [suite.run(CASES[name]) for name in names]


def assert_all_fail(device, names):
    assert [result.name for result in run(device, names) if result.outcome is not Outcome.FAILED] == []


def install_kernel(device, **methods):
    """Past the self-test, which would stop most of these before the suite saw them."""
    device.loaded_kernels["torch kernel"] = (
        type("Faulty", (TorchKernel,), methods)(device),
        Capability(State.WORKS),
    )


@pytest.mark.parametrize("name", DEVICE_FAULTS)
def test_a_faulty_device_is_caught(name, monkeypatch, request):
    (platform, owner, method, fault), checks = DEVICE_FAULTS[name]
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments, **options: fault(real, *arguments, **options))
    assert_all_fail(request.getfixturevalue(platform), checks)


@pytest.mark.parametrize("name", KERNEL_FAULTS)
def test_a_faulty_kernel_is_caught(name, sim):
    fault, checks = KERNEL_FAULTS[name]
    install_kernel(sim, launch=lambda _, plan, stream: fault(TorchKernel(sim).launch, plan, stream))
    results = run(sim, checks)
    assert [result for result in results if "memory after a" not in result.reason] == []
    assert {result.outcome for result in results} == {Outcome.FAILED}


def test_every_check_has_a_fault_that_fails_it():
    caught = {name for _, names in (*DEVICE_FAULTS.values(), *KERNEL_FAULTS.values()) for name in names}
    assert caught == set(CASES)


def test_a_hang_is_a_failure(sim, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(SimEvent, "_wait", lambda event, timeout_s: released.wait())
    [result] = run(sim, ["events.a_wait_returns_after_the_work"], timeout_s=0.05)
    released.set()
    assert (result.outcome, result.reason) == (Outcome.FAILED, "it hung for 0.2 s")


def test_a_peer_that_cannot_start_is_a_failure_with_its_last_words(cpu, monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    [result] = run(cpu, ["ipc.both_processes_see_the_same_bytes"])
    assert result.outcome is Outcome.FAILED
    assert "No module named" in result.reason


def test_a_peer_may_take_longer_to_start_than_to_answer(cpu, monkeypatch):
    ready_then_silent = r"""
import os, sys, time
time.sleep(0.3)
os.write(int(sys.argv[1]), b'{"value": null}\n')
while os.read(int(sys.argv[1]), 4096): pass
"""
    monkeypatch.setattr(peer, "_PROGRAM", ready_then_silent)
    sides = []

    def side(channel):
        sides.append(channel)

    with closing(peer.Peer()) as other, pytest.raises(CheckError, match=r"was silent for 0\.05 s"):
        other.converse(cpu, 0.05, side, "side")
    assert sides


@pytest.mark.parametrize(
    ("state", "outcome"), [(State.ABSENT, Outcome.SKIPPED), (State.BROKEN, Outcome.FAILED)]
)
def test_absent_skips_and_broken_fails(sim, monkeypatch, state, outcome):
    monkeypatch.setattr(sim, "capability", lambda feature: Capability(state, "no clock"))
    sim.loaded_kernels["torch kernel"] = (None, Capability(state, "no compiler"))
    results = run(sim, ["events.timed_events_measure_seconds", "copies.dense_blocks"])
    assert [dataclasses.astuple(result)[1:3] for result in results] == [
        (outcome, f"{Feature.EVENT_TIMING.value} is {state.value}: no clock"),
        (outcome, f"the torch kernel is {state.value}: no compiler"),
    ]


def test_a_kernel_that_refuses_every_plan_is_skipped_not_passed(sim):
    install_kernel(sim, refusal=lambda _, plan: "too small")
    [result] = run(sim, ["copies.dense_blocks"])
    assert (result.outcome, result.reason) == (Outcome.SKIPPED, "the kernel refuses these plans: too small")
