"""The conformance suite. On the fakes a check is skipped only where a kernel refuses all of its plans."""

import pytest

from kvhal.conformance import Outcome, Suite, cases
from kvhal.hal import load_kernel
from kvhal_backends.accelerator_streams import AcceleratorEvent

CASES = {case.name: case for case in cases()}
PAGEABLE = {"pageable_host_memory"}
REFUSED = {
    "DmaKernel": PAGEABLE,
    "NativeDmaKernel": PAGEABLE,
    "CudaKernel": PAGEABLE,
    "MusaAiterKernel": {
        "strided_blocks",
        "pages_that_share_one_allocation",
        "more_runs_than_one_driver_batch",
    },
}


@pytest.fixture(scope="module")
def suite(device):
    with Suite(device, timeout_s=30) as suite:
        yield suite


@pytest.mark.parametrize("name", CASES)
def test_it_conforms(suite, name):
    case = CASES[name]
    result = suite.run(case)
    kernel = case.kernel and load_kernel(suite.device, case.kernel)[0]
    if case.kernel == "triton":  # It has lanes of its own.
        assert (result.outcome, "Triton is not installed" in result.reason) == (Outcome.SKIPPED, True)
    elif case.check.body.__name__ in REFUSED.get(type(kernel).__name__, ()):
        assert (result.outcome, "refuses these plans" in result.reason) == (Outcome.SKIPPED, True)
    else:
        assert result.outcome is Outcome.PASSED, result.reason


def test_a_missing_stream_wait_is_caught(suite, monkeypatch):
    monkeypatch.setattr(AcceleratorEvent, "hold_back", lambda event, stream: None)
    result = suite.run(CASES["streams.a_stream_waits_for_another"])
    assert result.outcome is Outcome.FAILED
    assert "after its wait" in result.reason
