"""What works on a device, and how well that is known."""

from dataclasses import dataclass
from enum import Enum


class State(str, Enum):
    WORKS = "works"
    ABSENT = "absent"
    BROKEN = "broken"


class Feature(str, Enum):
    """The optional parts of a device. Memory, streams, events and copies are never optional."""

    PINNED_HOST_MEMORY = "pinned_host_memory"
    EVENT_TIMING = "event_timing"
    MEMORY_IPC = "memory_ipc"
    EVENT_IPC = "event_ipc"


class Evidence(str, Enum):
    """The strongest check that a backend or kernel has passed in its own project's tests."""

    HARDWARE = "hardware"
    FAKE_RUNTIME = "real plug-in on a fake runtime"
    COMPILED = "interpreted or compiled only"
    NAMES_ONLY = "names only"
    SIMULATED = "simulated"


@dataclass(frozen=True)
class Capability:
    """Absent means not offered here; broken means offered, tried and failed. Both carry the reason."""

    state: State
    reason: str = ""

    @property
    def works(self) -> bool:
        return self.state is State.WORKS
