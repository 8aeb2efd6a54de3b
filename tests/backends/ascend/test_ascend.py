"""This process cannot import torch: torch_npu makes that fail without a runtime."""

import os

from tests import fakes
from tests.backends.launch import run_tests


def test_on_an_a2():
    shared = ("on_any_conformance.py", "on_any_device.py", "on_any_ipc.py", "on_any_kernels.py")
    run_tests(
        fakes.ascend(), "ascend", *shared, "on_any_engine.py", "on_any_measurement.py", "ascend/on_a2.py"
    )


def test_on_an_a3_with_expandable_segments():
    """vLLM-Ascend turns these on, and torch_npu then shares memory through other calls."""
    environment = {**fakes.ascend(soc="Ascend910_9382"), "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
    environment["PYTEST_ADDOPTS"] = "-k 'not native'"  # It is dma again, which the A2 shows.
    run_tests(environment, "ascend", "on_any_conformance.py", "ascend/on_a3.py")


def test_on_an_older_runtime():
    without = (
        "aclrtHostRegisterV2",
        "aclrtIpcGetEventHandle",
        "aclrtIpcMemGetExportKey",
        "aclrtGetLastError",
        "aclrtMemcpyBatchAsync",
    )
    environment = fakes.ascend(without=without, cann_version="8.2.0", driver_version="25.2.0", zero_uuid=1)
    run_tests(environment, "ascend", "ascend/on_old_runtime.py")


REASON = """
from kvhal.hal import UnavailableError, open_device
try:
    open_device("ascend")
except UnavailableError as reason:
    print(reason)
print(open_device())
"""


def test_hidden_devices_are_named():
    output = fakes.run({**fakes.ascend(), "ASCEND_RT_VISIBLE_DEVICES": "7"}, "-c", REASON)
    assert "ASCEND_RT_VISIBLE_DEVICES='7' leaves no device visible" in output
    assert output.endswith("cpu:0\n")


def test_a_plug_in_with_no_cann_is_named():
    output = fakes.run({**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "-c", REASON)
    assert "torch_npu does not load" in output
    assert "set_env.sh" in output
    assert output.endswith("cpu:0\n")
