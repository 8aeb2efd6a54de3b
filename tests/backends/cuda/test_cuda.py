import pytest
import torch

from kvhal.hal import UnavailableError, open_device
from tests import fakes
from tests.backends.launch import run_tests


def test_on_the_fake_device():
    shared = ("on_any_conformance.py", "on_any_device.py", "on_any_ipc.py", "on_python_device.py")
    run_tests(fakes.cuda(), "cuda", *shared, "cuda/on_cuda.py")


@pytest.mark.parametrize(
    ("hip", "reason"), [(None, "built without CUDA; install a CUDA build"), ("7.0", "built for ROCm")]
)
def test_another_build_of_torch_is_named(monkeypatch, hip, reason):
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(UnavailableError, match=reason):
        open_device("cuda")


def test_importing_the_backends_loads_no_vendor_code():
    program = """
import sys, torch
before = set(sys.modules)
import kvhal_backends.ascend, kvhal_backends.cuda, kvhal_backends.musa
assert not {name for name in set(sys.modules) - before if name.startswith(("torch_", "triton"))}
assert "libcuda.so" not in open("/proc/self/maps").read()
"""
    fakes.run({**fakes.cuda(), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, "-c", program)
