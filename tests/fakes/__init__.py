"""Fake accelerators, for tests on a machine that has none. See README.md beside this file."""

from tests.fakes.environments import ascend, cuda, cuda_kernel_on_the_host, musa, run
from tests.fakes.switches import counted, library, switched

__all__ = ["ascend", "counted", "cuda", "cuda_kernel_on_the_host", "library", "musa", "run", "switched"]
