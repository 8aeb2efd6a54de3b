"""The Triton kernel's host side on the fake CUDA device, whose streams run the interpreter."""

import pytest

from kvhal.hal import Capability, Copier, Evidence, State, load_kernel, open_device
from kvhal.hal.selftest import self_test
from kvhal_kernels import triton_kernel
from tests.backends.paged import assert_uses_the_devices_address_of_host_memory, calls_for, layers
from tests.fakes.torch_device import operators


class Queued:
    def __init__(self, program):
        self.program, self.grids = program, []

    def __getitem__(self, grid):
        self.grids.append(grid)
        return lambda *arguments, **options: operators.launch(self.program[grid], *arguments, **options)


@pytest.fixture
def kernel(monkeypatch):
    device = open_device("cuda", 1)
    monkeypatch.setattr(triton_kernel, "_interpreted", lambda: False)
    kernel = triton_kernel.TritonKernel(device)
    kernel.program = Queued(kernel.program)
    monkeypatch.setitem(device.loaded_kernels, "triton kernel", (kernel, Capability(State.WORKS)))
    return kernel


def test_it_passes_the_self_test_on_mapped_memory(kernel):
    assert (kernel.reaches_host, kernel.evidence) == (True, Evidence.COMPILED)
    self_test(kernel)
    assert_uses_the_devices_address_of_host_memory(kernel)


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize(("reaches_host", "copies"), [(True, 1), (False, 2)])
def test_any_layers_blocks_and_slots_are_one_launch_of_a_bounded_grid(kernel, reaches_host, copies, to_host):
    kernel.reaches_host, copier = reaches_host, Copier(kernel.device, "triton")
    for case in (layers(1, 1, to_host=to_host), layers(9, 8, slots=4, to_host=to_host)):
        assert calls_for(copier, case) == (1, copies)
    assert set(kernel.program.grids) == {(1,), (triton_kernel.MOST_PROGRAMS,)}


def test_the_interpreter_is_never_given_device_memory():
    _, capability = load_kernel(open_device("cuda", 0), "triton")
    assert (capability.state, "unset TRITON_INTERPRET" in capability.reason) == (State.ABSENT, True)
