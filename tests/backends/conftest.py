"""Fixtures for the tests that run on a fake. Outside one, torch may not even be importable."""

import ctypes
import os

import pytest

from tests import fakes


@pytest.fixture(scope="session")
def backend():
    from kvhal.hal.registry import backends

    return backends()[os.environ["FAKE_PLATFORM"]]


@pytest.fixture(scope="session")
def device(backend):
    """Not the first, so that a call made without selecting it goes wrong."""
    return backend.open(1)


@pytest.fixture(scope="session", autouse=True)
def cuda_kernel_on_the_host():
    """On the fake driver, the native kernel is its own source, built by the C++ compiler."""
    with pytest.MonkeyPatch.context() as patch:
        if os.environ.get("FAKE_PLATFORM") == "cuda":
            library = ctypes.CDLL(str(fakes.cuda_kernel_on_the_host()))
            patch.setattr("kvhal_kernels.native_cuda.load_library", lambda name, abi_version: library)
        yield
