"""The C gather and scatter of csrc/host_copy.c, for devices whose memory the CPU addresses."""

import ctypes

import torch

from kvhal.hal import CopyPlan, Device, Kernel, Stream
from kvhal_kernels.c_plan import CPlan
from kvhal_kernels.library import load_library, path_names

ABI_VERSION = 2
PORTABLE_PATH = 0
# A smaller copy fits a core's own cache, where ordinary stores leave it for its next reader.
STREAMING_BYTES = 256 << 10
# Starting a thread costs about as much as copying half a MiB.
BYTES_PER_THREAD = 4 << 20
# A few cores fill the memory bus, so more would gain nothing.
MOST_THREADS = 8
_FIRST_GLANCE_NS, _LONGEST_GLANCE_NS = 300_000, 5_000_000


class NativeKernel(Kernel):
    name = "native"
    priority = 100

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self._library = library = load_library("host_copy", ABI_VERSION)
        self._keeping_gil = ctypes.PyDLL(library._name)
        self._job_words = -(-library.kvhal_job_bytes() // 8)
        self.paths = path_names(library)
        """The ways of copying that this processor runs, the fastest last."""

    @classmethod
    def serves(cls, device: Device) -> bool:
        return device.cpu_addressable

    def describe(self) -> str:
        return self.paths[-1]

    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        path = len(self.paths) - 1 if plan.size_bytes >= STREAMING_BYTES else PORTABLE_PATH
        allowed = MOST_THREADS if stream.takes_every_core else torch.get_num_threads()
        threads = max(1, min(allowed, plan.size_bytes // BYTES_PER_THREAD, MOST_THREADS))
        stream.submit(lambda: self.copy_now(plan, path, threads))

    def copy_now(self, plan: CopyPlan, path: int, threads: int) -> int:
        """Copy by `paths[path]`, and wait for the end. Returns how many threads copied."""
        job, c_plan = (ctypes.c_int64 * self._job_words)(), ctypes.pointer(CPlan.of(plan))
        try:
            used: int = self._library.kvhal_begin_copy(job, c_plan, path, threads)
            self._await(job)
        finally:
            self._await(job)  # Even after an interrupt, no thread outlives its job.
        return used

    def _await(self, job: object) -> None:
        """Beside a busy thread the GIL comes 5 ms after it is asked for, so that is done during the copy."""
        glance_ns = _FIRST_GLANCE_NS
        while not self._keeping_gil.kvhal_await_copy(job, 0):
            self._library.kvhal_await_copy(job, glance_ns)
            glance_ns = min(4 * glance_ns, _LONGEST_GLANCE_NS)
