"""The Triton kernel in the interpreter, on the simulated device's late streams."""

import pytest
from hypothesis import given, settings

from kvhal.conformance import Outcome, Suite, cases
from kvhal.conformance.suite import hash_cases
from kvhal.hal import State, load_kernel, open_device
from tests.engine.rig import round_trip
from tests.kernels import model
from tests.kernels.harness import check

CASES = {case.name: case for case in cases("triton") if case.kernel}
# These take most of the time, and add nothing that depends on where the packed bytes are.
SLOW = ("copies.more_runs_than_one_driver_batch[triton]", "copies.megabytes_at_once[triton]")


def kernel_on_sim(way):
    kernel, capability = load_kernel(open_device("sim"), "triton")
    assert kernel is not None, capability.reason
    kernel.reaches_host = way == "mapped"
    return kernel


@pytest.mark.parametrize(
    ("way", "name"), [(way, name) for way in ("staged", "mapped") for name in CASES if name not in SLOW]
)
def test_it_conforms(way, name):
    with Suite(kernel_on_sim(way).device) as suite:
        result = suite.run(CASES[name])
    assert result.outcome is Outcome.PASSED, result.reason


@pytest.mark.parametrize("name", SLOW)
def test_large_plans_conform(name):
    test_it_conforms("staged", name)


@pytest.mark.parametrize("way", ["staged", "mapped"])
@settings(max_examples=10)
@given(case=model.cases())
def test_random_copies(way, case):
    kernel = kernel_on_sim(way)
    check(case, kernel.device, kernel.launch)


@pytest.mark.parametrize("case", hash_cases("triton"), ids=lambda case: case.name)
def test_the_hash_kernel_conforms(case):
    with Suite(open_device("sim")) as suite:
        result = suite.run(case)
    assert result.outcome is Outcome.PASSED, result.reason


def test_the_engine_round_trips(tmp_path):
    assert round_trip(kernel_on_sim("staged").device, tmp_path) == {"triton"}


def test_the_cpu_has_no_triton_kernel():
    assert load_kernel(open_device("cpu"), "triton")[1].state is State.ABSENT
