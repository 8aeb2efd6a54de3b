"""Every check of the suite, on the backends that need no accelerator."""

import pytest

from kvhal.conformance import Outcome, Suite, cases
from kvhal.hal import Feature, load_kernel, open_device

ABSENT = {"cpu": {Feature.PINNED_HOST_MEMORY}, "sim": {Feature.MEMORY_IPC, Feature.EVENT_IPC}}


@pytest.fixture(scope="module", params=ABSENT)
def suite(request):
    with Suite(open_device(request.param)) as suite:
        yield suite


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_case(suite, case):
    result = suite.run(case)
    lacks_kernel = case.kernel not in (None, "torch") and load_kernel(suite.device, case.kernel)[0] is None
    if lacks_kernel or ABSENT[suite.device.platform] & set(case.check.needs):
        assert result.outcome is Outcome.SKIPPED, result.reason
        assert " is absent: " in result.reason
    else:
        assert result.outcome is Outcome.PASSED, result.reason
