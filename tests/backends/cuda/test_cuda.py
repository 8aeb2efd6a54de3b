import ctypes
import re
import runpy
import subprocess

import pytest
import torch

from kvhal.hal import UnavailableError, open_device
from kvhal_kernels import native_cuda
from tests import fakes
from tests.backends.launch import run_tests
from tests.fakes.build import ROOT


def test_on_the_fake_device():
    shared = ("on_any_conformance.py", "on_any_device.py", "on_any_ipc.py", "on_python_device.py")
    run_tests(
        fakes.cuda(),
        "cuda",
        *shared,
        "on_any_kernels.py",
        "on_any_engine.py",
        "on_any_measurement.py",
        "cuda/on_cuda.py",
    )


def test_nvcc_builds_the_kernel_with_wide_accesses(tmp_path):
    build = runpy.run_path(str(ROOT / "ci" / "native_build.py"))
    source, ptx = build["SOURCES"] / "cuda_copy.cu", tmp_path / "kernel.ptx"
    build["compile_cuda"](source, tmp_path / "libcuda_copy.so")
    loaded = ctypes.CDLL(str(tmp_path / "libcuda_copy.so"))
    assert loaded.kvhal_abi_version() == native_cuda.ABI_VERSION
    assert hasattr(loaded, "kvhal_launch")
    subprocess.run(["nvcc", "-ptx", "-arch=sm_80", "-o", ptx, source], check=True)
    text = ptx.read_text()
    assert re.search(r"\bld(\.global)?\.v(4\.[ub]32|2\.[ub]64)", text)
    assert re.search(r"\bst(\.global)?\.v(4\.[ub]32|2\.[ub]64)", text)
    assert ".local" not in text  # What a lane holds in flight stays in registers.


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
