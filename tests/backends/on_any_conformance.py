"""The conformance suite's checks of a device. On the fakes, none may be skipped."""

import pytest

from kvhal.conformance import Outcome, Suite, cases
from kvhal_backends.accelerator_streams import AcceleratorEvent

CASES = {case.name: case for case in cases() if case.kernel is None}


@pytest.fixture(scope="module")
def suite(device):
    with Suite(device, timeout_s=30) as suite:
        yield suite


@pytest.mark.parametrize("name", CASES)
def test_the_device_conforms(suite, name):
    result = suite.run(CASES[name])
    assert result.outcome is Outcome.PASSED, result.reason


def test_a_missing_stream_wait_is_caught(suite, monkeypatch):
    monkeypatch.setattr(AcceleratorEvent, "hold_back", lambda event, stream: None)
    result = suite.run(CASES["streams.a_stream_waits_for_another"])
    assert result.outcome is Outcome.FAILED
    assert "after its wait" in result.reason
