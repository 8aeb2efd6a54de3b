"""The hash kernels that run on this processor, and that wrong ones are caught."""

import copy

import pytest
import torch

from kvhal.conformance import Outcome, Suite
from kvhal.conformance.suite import hash_cases
from kvhal.hal import State, open_device
from kvhal.hal.loader import HASH_KERNELS, best_hash_kernel
from kvhal.hal.sparse_kernel import Codes
from kvhal.hal.sparse_selftest import self_test
from kvhal_backends.sim import SimDevice
from kvhal_kernels.hash_native import NativeHashKernel
from kvhal_kernels.hash_reference import TorchHashKernel


def kernel(name):
    found, capability = HASH_KERNELS.load(open_device("cpu"), name)
    assert found is not None, capability.reason
    return found


def scored(some, blocks, queries):
    codes = Codes.blank(*blocks.shape, blocks.device)
    rows = torch.arange(len(blocks), dtype=torch.int32)
    some.encode(blocks, rows, codes)
    return some.score(queries[None], rows[None], codes)[0]


@pytest.mark.parametrize("case", [*hash_cases("torch"), *hash_cases("native")], ids=lambda case: case.name)
def test_it_conforms(case):
    with Suite(open_device("cpu")) as suite:
        result = suite.run(case)
    assert result.outcome is Outcome.PASSED, result.reason


@pytest.mark.parametrize(("vectors", "bits"), [(16, 32), (32, 64), (64, 96), (16, 576), (16, 4608)])
def test_every_way_of_counting_bits(vectors, bits):
    native = copy.copy(kernel("native"))
    assert native.paths[0] == "portable"
    while native.paths:
        self_test(native, vectors, bits, queries=5)
        native.paths = native.paths[:-1]


def test_native_agrees_with_the_reference_on_any_numbers():
    torch.manual_seed(0)
    blocks, queries = 30 * torch.randn(300, 32, 128) + 100 * torch.randn(128), torch.randn(4, 128)
    queries[1] = 0
    native, reference = (scored(kernel(name), blocks, queries) for name in ("native", "torch"))
    # A sum in another order can round a scale or a mean to the next bfloat16.
    assert torch.isclose(native, reference, rtol=1e-4, atol=1e-2).float().mean() > 0.98
    torch.testing.assert_close(native, reference, rtol=0.01, atol=10)


def test_a_score_finds_one_vector_among_thousands():
    torch.manual_seed(0)
    blocks = torch.randn(200, 32, 64) + 3 * torch.randn(64)
    queries = blocks[::20, 7] - blocks.mean((0, 1))
    assert scored(kernel("native"), blocks, queries).argmax(1).tolist() == list(range(0, 200, 20))


@pytest.mark.parametrize(
    ("hook", "spoil", "what"),
    [
        ("_encode", lambda codes: codes.signs[0, 0, 0].bitwise_xor_(1), "signs"),
        ("_encode", lambda codes: codes.scales.mul_(1.02), "scales"),
        ("_encode", lambda codes: codes.means[1].fill_(1), "means"),
        ("_score", lambda scores: scores[0, 0, 0].add_(0.5), "scores"),
        ("_score", lambda scores: scores.nan_to_num_(neginf=0), "scores"),
    ],
)
def test_a_wrong_kernel_is_broken_and_fails_every_check(monkeypatch, hook, spoil, what):
    device, real = SimDevice(seed=1), getattr(TorchHashKernel, hook)
    assert HASH_KERNELS.load(device, "torch")[1].works
    monkeypatch.setattr(TorchHashKernel, hook, lambda *given: (real(*given), spoil(given[-1])))
    capability = HASH_KERNELS.load(SimDevice(seed=2), "torch")[1]
    assert (capability.state, f"wrong {what}" in capability.reason) == (State.BROKEN, True)
    with Suite(device) as suite:
        assert {suite.run(case).outcome for case in hash_cases("torch")} == {Outcome.FAILED}


def test_a_broken_kernel_is_passed_over_with_its_reason(monkeypatch, caplog):
    assert best_hash_kernel(open_device("cpu")).name == "native"
    monkeypatch.setattr(open_device("cpu"), "loaded_kernels", {})
    monkeypatch.setattr(NativeHashKernel, "_encode", lambda *_: None)
    assert best_hash_kernel(open_device("cpu")).name == "torch"
    assert "the native hash kernel is broken: it gave wrong signs" in caplog.text


def test_arguments_are_checked_before_any_pointer_is_taken():
    native, codes = kernel("native"), Codes.blank(2, 16, 32, torch.device("cpu"))
    rows = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"blocks is .*\[1, 16, 64\].*\[1, 16, 32\]"):
        native.encode(torch.zeros(1, 16, 64), rows, codes)
    with pytest.raises(ValueError, match=r"rows is torch\.int64"):
        native.score(torch.zeros(1, 1, 32), rows[None].long(), codes)
    with pytest.raises(ValueError, match="24 vectors"):
        Codes.blank(2, 24, 32, torch.device("cpu"))
    assert native.score(torch.zeros(1, 3, 32), rows[None, :0], codes).shape == (1, 3, 0)


def test_a_missing_operator_makes_a_kernel_absent(monkeypatch):
    def encode(*_):
        raise NotImplementedError("Could not run 'aten::mean'. This could be because...")

    monkeypatch.setattr(TorchHashKernel, "_encode", encode)
    capability = HASH_KERNELS.load(SimDevice(), "torch")[1]
    assert capability.state is State.ABSENT
    assert capability.reason == "torch lacks an operator here: Could not run 'aten::mean'"
