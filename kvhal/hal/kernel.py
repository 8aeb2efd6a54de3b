"""What all kernels share, and the contract of those that carry out copy plans."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from kvhal.hal.capability import Evidence
from kvhal.hal.device import Device, Stream
from kvhal.hal.plan import CopyPlan


class BaseKernel(ABC):
    """A subclass's constructor raises `UnavailableError`, with the reason, if it cannot run here."""

    name: ClassVar[str]
    """Of several kernels with one name, the first that is not absent is used."""
    priority: ClassVar[int] = 0
    """Kernels are tried from the highest down, unless `auto` has measured them."""
    levels: ClassVar[Mapping[str, Evidence]] = {}
    """The kernel's evidence, by platform, where that is not the backend's."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @classmethod
    @abstractmethod
    def serves(cls, device: Device) -> bool:
        """Whether it is meant for this kind of device at all."""

    @property
    def evidence(self) -> Evidence:
        return self.levels.get(self.device.platform, self.device.evidence)

    def describe(self) -> str:
        """The variant in use, such as an instruction set, for the probe."""
        return ""


class Kernel(BaseKernel):
    """A copy kernel. The `transfer` setting selects one by its `name`."""

    wanted: ClassVar[bool | None] = None
    """True if `auto` is to take it before any other, and False if never."""

    def refusal(self, plan: CopyPlan) -> str | None:
        """Why the kernel cannot carry out this valid plan, or None if it can."""
        return None

    @abstractmethod
    def launch(self, plan: CopyPlan, stream: Stream) -> None:
        """Queue the whole copy on `stream`. Threads may call this at once, each with its own stream."""
