"""Lists the checks and runs them, each within a deadline."""

import concurrent.futures
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import ModuleType

from kvhal.conformance import copies, errors, events, hashing, ipc, memory, streams
from kvhal.conformance.assertions import CheckError, Skip, describe
from kvhal.conformance.check import Check, Context, in_thread
from kvhal.conformance.peer import Peer
from kvhal.hal import Capability, Device, State, kernel_names
from kvhal.hal.kernel import BaseKernel
from kvhal.hal.loader import COPY_KERNELS, HASH_KERNELS, KernelLoader

_WAITS_PER_CHECK = 4


class Outcome(str, Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Case:
    """A check of the device or, with a kernel's name, of that kernel."""

    check: Check
    kernel: str | None = None
    loader: KernelLoader[BaseKernel] = field(default=COPY_KERNELS, repr=False)

    @property
    def name(self) -> str:
        return self.check.name if self.kernel is None else f"{self.check.name}[{self.kernel}]"


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    reason: str
    seconds: float


def cases(kernel: str | None = None) -> list[Case]:
    """The checks of a device, then those of the named kernel or of every installed one."""
    of_device, of_kernel = _checks_in(memory, streams, events, errors, ipc), _checks_in(copies)
    kernels = kernel_names() if kernel is None else [kernel]
    return [*map(Case, of_device), *(Case(check, name) for name in kernels for check in of_kernel)]


def hash_cases(kernel: str | None = None) -> list[Case]:
    """The checks of the hash kernel of that name, if there is one, or of every installed one."""
    kernels = [name for name in HASH_KERNELS.names() if kernel in (None, name)]
    return [Case(check, name, HASH_KERNELS) for name in kernels for check in _checks_in(hashing)]


def _checks_in(*modules: ModuleType) -> list[Check]:
    return [found for module in modules for found in vars(module).values() if isinstance(found, Check)]


class Suite(AbstractContextManager["Suite"]):
    """Runs cases on one device. `timeout_s` bounds each wait. Close it to end the process used for IPC.

    `device` may be changed between cases, which saves starting that process again.
    """

    def __init__(self, device: Device, timeout_s: float = 60.0) -> None:
        self.device = device
        self.timeout_s = timeout_s
        self._peer = Peer()

    def run(self, case: Case) -> Result:
        """A case that needs something absent is skipped. Any fault, a hang included, is a failed result."""
        started, deadline_s = time.perf_counter(), _WAITS_PER_CHECK * self.timeout_s
        ended, _ = concurrent.futures.wait([in_thread(lambda: self._run(case))], deadline_s)
        outcome, reason = ended.pop().result() if ended else (Outcome.FAILED, f"it hung for {deadline_s:g} s")
        if outcome is Outcome.FAILED:
            self._peer.close()  # A conversation that broke off cannot be resumed.
        return Result(case.name, outcome, reason, time.perf_counter() - started)

    def close(self) -> None:
        self._peer.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, case: Case) -> tuple[Outcome, str]:
        ctx = Context(self.device, self.timeout_s, case.check.name)
        ctx.peer = self._peer
        faults: list[tuple[Outcome, str]] = []
        for step in (partial(_perform, ctx, case), ctx.close):
            try:
                step()
            except Exception as error:  # noqa: BLE001 - whatever a backend raises is this case's result
                outcome = Outcome.SKIPPED if isinstance(error, Skip) else Outcome.FAILED
                faults.append((outcome, describe(error)))
        return faults[0] if faults else (Outcome.PASSED, "")


def _perform(ctx: Context, case: Case) -> None:
    for feature in case.check.needs:
        _need(feature.value, ctx.device.capability(feature))
    if case.kernel is not None:
        ctx.kernel, capability = case.loader.load(ctx.device, case.kernel)
        _need(f"the {case.kernel} {case.loader.noun}", capability)
    case.check.body(ctx)


def _need(what: str, capability: Capability) -> None:
    if not capability.works:
        kind = Skip if capability.state is State.ABSENT else CheckError
        raise kind(f"{what} is {capability.state.value}: {capability.reason}")
