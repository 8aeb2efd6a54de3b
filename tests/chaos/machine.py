"""Faults of the machine that a test may not cause for real: a step of the wall clock, and a limit on threads.

They reach the processes that the run forks. A private sidecar is a new program, so its clock stays true,
like that of another host on the same tiers.
"""

import ctypes
import mmap
import threading
import time

_start, _time_ns = threading.Thread.start, time.time_ns


class _State(ctypes.Structure):
    _fields_ = (
        ("clock_step_ns", ctypes.c_int64),
        ("limited_since", ctypes.c_double),  # A process that was born before this can start no thread.
        ("refused_threads", ctypes.c_int64),
    )


state = _State.from_buffer(mmap.mmap(-1, ctypes.sizeof(_State)))


def install():
    """Call it in each forked process."""
    born = time.monotonic()

    def start(thread):
        if born < state.limited_since:
            state.refused_threads += 1
            raise RuntimeError("can't start new thread")
        _start(thread)

    threading.Thread.start = start
    time.time_ns = lambda: _time_ns() + state.clock_step_ns


def start_thread(target, *arguments):
    """For the run's own threads, which the limit spares."""
    _start(thread := threading.Thread(target=target, args=arguments, daemon=True))
    return thread
