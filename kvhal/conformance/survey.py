"""What `kvhal probe` reports: the state of each platform, found by running a few of the checks."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from kvhal.conformance.assertions import describe
from kvhal.conformance.check import Context
from kvhal.conformance.suite import Case, Outcome, Suite, cases, hash_cases
from kvhal.hal import CopyPlan, Device, DeviceInfo, HalError, UnavailableError, open_device, platforms
from kvhal.hal.capability import Evidence, Feature, State
from kvhal.hal.copier import AUTO, Copier
from kvhal.hal.kernel import BaseKernel
from kvhal.hal.loader import COPY_KERNELS, HASH_KERNELS, KernelLoader, load_kernel
from kvhal.hal.tuning import best_seconds, typical_plans

_TIMEOUT_S = 30.0
# The plan that is timed, and that `auto` is asked about.
_PLAN_BYTES, _RUN_BYTES = 64 << 20, 32 << 10


@dataclass
class Status:
    state: State
    reason: str = ""
    evidence: Evidence | None = None
    to_host_gb_per_s: float | None = None
    to_device_gb_per_s: float | None = None


@dataclass
class Platform:
    state: State
    reason: str = ""
    devices: int = 0
    evidence: Evidence | None = None
    device: DeviceInfo | None = None
    """The first device, which is the one that was tried."""
    capabilities: dict[str, Status] = field(default_factory=dict)
    kernels: dict[str, Status] = field(default_factory=dict)
    auto_kernel: str | None = None
    hash_kernels: dict[str, Status] = field(default_factory=dict)

    @property
    def sound(self) -> bool:
        statuses = (*self.capabilities.values(), *self.kernels.values(), *self.hash_kernels.values())
        return State.BROKEN not in (self.state, *(status.state for status in statuses))


def survey() -> dict[str, Platform]:
    """Every platform, by name. Whatever goes wrong on one is its status."""
    surveyed: dict[str, Platform] = {}
    suite: Suite | None = None
    with ExitStack() as resources:
        for name in sorted(platforms()):
            found = surveyed[name] = Platform(State.WORKS)
            try:
                device = open_device(name)
                found.devices, found.evidence, found.device = device.count(), device.evidence, device.info
                suite = suite or resources.enter_context(Suite(device, _TIMEOUT_S))
                suite.device = device
                _try_parts(suite, found)
                if found.state is State.WORKS:
                    with closing(Context(device, _TIMEOUT_S, name)) as ctx:
                        _time_copies(ctx, found)
            except Exception as error:  # noqa: BLE001 - one backend's fault must not hide the others
                absent = isinstance(error, UnavailableError) and found.device is None
                found.state, found.reason = State.ABSENT if absent else State.BROKEN, describe(error)
    return surveyed


def choose(platform: str | None, transfer: str) -> tuple[str, str]:
    """The platform and the kernel that these settings give for a typical plan. Raises a `HalError`."""
    device = open_device(platform)
    with closing(Context(device, _TIMEOUT_S, transfer)) as ctx:
        return device.platform, _kernel_for(device, transfer, _typical_plans(ctx))


def _try_parts(suite: Suite, found: Platform) -> None:
    device, chosen = suite.device, [case for case in cases() if case.check.probed]
    basics = _try(suite, (case for case in chosen if case.kernel is None and not case.check.needs))
    found.capabilities["streams_and_copies"] = basics
    if basics.state is not State.WORKS:  # Every other check would only fail in the same way.
        found.state, found.reason = State.BROKEN, "its streams and copies do not work"
        return
    for feature in Feature:
        offered = device.capability(feature)
        status = Status(offered.state, offered.reason)
        if offered.works:
            status = _try(suite, (case for case in chosen if feature in case.check.needs), offered.reason)
        found.capabilities[feature.value] = status
    found.kernels = _try_kernels(suite, COPY_KERNELS, chosen)
    found.hash_kernels = _try_kernels(suite, HASH_KERNELS, hash_cases())


def _try_kernels(suite: Suite, loader: KernelLoader[BaseKernel], some: list[Case]) -> dict[str, Status]:
    statuses = {}
    for name in loader.names():
        kernel, offered = loader.load(suite.device, name)
        statuses[name] = Status(offered.state, offered.reason)
        if kernel is not None:
            probed = (case for case in some if case.kernel == name and case.check.probed)
            statuses[name] = replace(_try(suite, probed, offered.reason), evidence=kernel.evidence)
    return statuses


def _try(suite: Suite, some: Iterable[Case], note: str = "") -> Status:
    results = []
    for case in some:
        results.append(result := suite.run(case))
        if result.outcome is Outcome.FAILED:
            return Status(State.BROKEN, f"{result.reason} (in {result.name})")
    if all(result.outcome is Outcome.SKIPPED for result in results):
        return Status(State.ABSENT, results[0].reason)
    return Status(State.WORKS, note)


def _time_copies(ctx: Context, found: Platform) -> None:
    gather, scatter = plans = _typical_plans(ctx)
    with suppress(HalError):  # Each kernel's own status says why.
        found.auto_kernel = _kernel_for(ctx.device, AUTO, plans)
    if not ctx.device.info.physical:
        return
    stream, memory, host = ctx.stream(), gather.table.pages[0].memory, gather.host.tensor

    def gb_per_s(queue: Callable[[], None]) -> float:
        return round(gather.size_bytes / best_seconds(queue, stream, ctx.timeout_s) / 1e9, 2)

    def measure(status: Status, to_host: Callable[[], None], to_device: Callable[[], None]) -> None:
        try:
            status.to_device_gb_per_s, status.to_host_gb_per_s = gb_per_s(to_device), gb_per_s(to_host)
        except Exception as error:  # noqa: BLE001 - a fault at this size makes only this part broken
            status.state, status.reason = State.BROKEN, describe(error)

    basics = found.capabilities["streams_and_copies"]
    measure(basics, partial(stream.copy, host, memory), partial(stream.copy, memory, host))
    for name, status in found.kernels.items():
        kernel, _ = load_kernel(ctx.device, name)
        if kernel and status.state is State.WORKS and not any(map(kernel.refusal, plans)):
            measure(status, partial(kernel.launch, gather, stream), partial(kernel.launch, scatter, stream))


def _typical_plans(ctx: Context) -> list[CopyPlan]:
    return typical_plans(ctx.device.allocate(_PLAN_BYTES), ctx.blank_host(_PLAN_BYTES), _RUN_BYTES)


def _kernel_for(device: Device, transfer: str, plans: Iterable[CopyPlan]) -> str:
    """One name, or "A to host, B to device" where the directions differ."""
    to_host, to_device = (kernel.name for kernel in map(Copier(device, transfer).kernel_for, plans))
    return to_host if to_host == to_device else f"{to_host} to host, {to_device} to device"
