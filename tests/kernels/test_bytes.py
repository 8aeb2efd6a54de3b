"""Both kernels against a model of the slot layout, on the whole of device and host memory."""

import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvhal.hal import Copier, open_device
from kvhal_kernels.native import NativeKernel
from tests.kernels.harness import check
from tests.kernels.model import Case, Part, cases, large_case

kernels = pytest.mark.parametrize("kernel", ["torch", "native"])
pairs = pytest.mark.parametrize(
    ("platform", "kernel"), [("cpu", "torch"), ("cpu", "native"), ("sim", "torch")]
)
directions = pytest.mark.parametrize("to_host", [True, False])


@pairs
@given(case=cases(), storage_offset=st.sampled_from([0, 64, 8, 3]))
def test_random_copies(platform, kernel, case, storage_offset):
    device = open_device(platform)
    check(case, device, Copier(device, kernel).copy, storage_offset)


@pairs
@directions
def test_a_large_copy(platform, kernel, to_host):
    device = open_device(platform)
    check(large_case(to_host), device, Copier(device, kernel).copy)


@given(case=cases())
def test_random_copies_on_every_instruction_set(case):
    kernel = NativeKernel(open_device("cpu"))
    for path in range(len(kernel.paths)):
        check(case, kernel.device, by_path(kernel, path, threads=1))


@directions
@pytest.mark.parametrize("threads", [1, 2, 1000])
def test_a_large_copy_on_every_instruction_set(to_host, threads):
    kernel = NativeKernel(open_device("cpu"))
    for path in range(len(kernel.paths)):
        check(large_case(to_host, 33_001), kernel.device, by_path(kernel, path, threads))


@directions
def test_torch_keeps_bits_that_arithmetic_would_change(to_host):
    """It moves aligned bytes as floating-point elements."""
    signalling_nan, negative_nan, negative_zero, subnormal = 0x7FF0 << 48 | 1, 2**64 - 1, 1 << 63, 1
    odd = struct.pack("4Q", signalling_nan, negative_nan, negative_zero, subnormal) * 32
    case = Case(to_host, [Part(0, 2, 256, 256, 2, 512)], [1, 0], [0], len(odd), len(odd))
    case.before = lambda: (odd, bytes(len(odd))) if to_host else (bytes(len(odd)), odd)
    device = open_device("cpu")
    check(case, device, Copier(device, "torch").copy)


@kernels
def test_a_copy_leaves_torch_thread_settings_alone(kernel, torch_threads):
    device = open_device("cpu")
    torch_threads(3)
    check(large_case(True), device, Copier(device, kernel).copy)
    assert torch.get_num_threads() == 3


def by_path(kernel, path, threads):
    return lambda plan, stream: stream.submit(lambda: kernel.copy_now(plan, path, threads))
