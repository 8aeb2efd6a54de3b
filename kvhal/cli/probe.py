"""`kvhal probe`: what works on this machine. It loads torch late, so that it can report a broken torch."""

import argparse
import importlib
import platform
import textwrap
from dataclasses import dataclass, field
from importlib.metadata import entry_points, version
from typing import TYPE_CHECKING

import msgspec

from kvhal.config import Settings, load_settings
from kvhal.config.wording import one_line
from kvhal.errors import SetupError
from kvhal.tiers import read_queue

if TYPE_CHECKING:
    from kvhal.conformance.survey import Platform, Status

_COLUMNS = 80


@dataclass
class _Report:
    versions: dict[str, str]
    platforms: dict[str, "Platform"] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)
    """The `platform` and `transfer` settings, where they are set."""
    preferred: dict[str, str] | None = None
    """The `platform` that kvhal was built for, with a `reason` if it is not here."""
    selected: dict[str, str] | None = None
    native_tiers: bool = False
    """Whether native code moves the tiers' records."""
    problems: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(arguments: argparse.Namespace) -> int:
    report = _Report(
        {"kvhal": version("kvhal"), "python": platform.python_version()},
        native_tiers=bool(read_queue.library()),
    )
    try:
        settings = load_settings()
    except SetupError as error:
        settings = None
        report.problems.append(str(error))
    try:
        report.versions["torch"] = str(importlib.import_module("torch").__version__)
    except Exception as error:  # noqa: BLE001 - a plug-in may raise anything
        report.problems.append(_explain_torch(error))
    else:
        _survey(report, settings)
    if arguments.json:
        print(msgspec.json.encode(report).decode())
    else:
        _show(report)
    return 0 if not report.problems and all(found.sound for found in report.platforms.values()) else 1


def _survey(report: _Report, settings: Settings | None) -> None:
    from kvhal.conformance.survey import choose, survey
    from kvhal.hal import State, open_device
    from kvhal.hal.registry import preferred_platform

    report.platforms = survey()
    if (preferred := preferred_platform()) is not None:
        report.preferred = {"platform": preferred}
        try:
            open_device(preferred)
        except Exception as error:  # noqa: BLE001 - a backend may raise anything
            report.preferred["reason"] = str(error)
    if settings is None:
        return
    report.asked = {
        key: getattr(settings, key) for key in ("platform", "transfer") if key in settings.sources
    }
    try:
        name, kernel = choose(settings.platform, settings.transfer)
        found = report.platforms[name]
        for part in (found, found.kernels.get(kernel)):
            if part is not None and part.state is State.BROKEN:
                raise SetupError(part.reason)
        report.selected = {"platform": name, "kernel": kernel}
    except Exception as error:  # noqa: BLE001 - a backend may raise anything
        asked = (f"{key} {value!r} from {settings.sources[key]}" for key, value in report.asked.items())
        report.problems.append(f"cannot use {' and '.join(asked) or 'the detected platform'}: {error}")


def _explain_torch(error: BaseException) -> str:
    root = error
    while root.__cause__ is not None:
        root = root.__cause__
    cause = f"torch does not import ({type(root).__name__}: {root})"
    culprits = [point for point in entry_points(group="torch.backends") if point.name in str(error)]
    if not culprits:
        return f"{cause}; reinstall torch, or the library that the error names"
    names = " and ".join(point.name for point in culprits)
    return (
        f"{cause}, because it loads the plug-in {names}. Install that vendor's runtime and put it on the "
        "library path (its set-up script does that), or uninstall the plug-in, or set "
        "TORCH_DEVICE_BACKEND_AUTOLOAD=0 to go on without it"
    )


def _show(report: _Report) -> None:
    _line("", ", ".join(f"{name} {number}" for name, number in report.versions.items()))
    for name, found in report.platforms.items():
        print()
        _show_platform(name, found)
    print()
    slow = "in Python, which is slower; a cache's log says why"
    _line("Tier reads: ", "native" if report.native_tiers else slow)
    how = "detected"
    if (preferred := report.preferred) is not None:
        lack = f", which cannot be used here: {preferred['reason']}" if "reason" in preferred else ""
        _line("Built for: ", preferred["platform"] + lack)
        how = how if lack else "as built"
    if report.selected is not None:
        how = ", ".join(f"{key} = {value}" for key, value in report.asked.items()) or how
        _line(
            "Selected: ",
            f"platform {report.selected['platform']}, kernel {report.selected['kernel']} ({how})",
        )
    for problem in report.problems:
        _line("Problem: ", problem)


def _show_platform(name: str, found: "Platform") -> None:
    _line(f"{name:8} {found.state.value:7} ", found.reason or (found.device.name if found.device else ""))
    if found.device is None or found.evidence is None:
        return
    info = found.device
    facts = {
        "devices": f"{found.devices}; the first was tried and has {info.total_memory_bytes / 2**30:.1f} GiB",
        "versions": ", ".join(f"{part} {number}" for part, number in info.versions.items()),
        "evidence": found.evidence.value + ("" if info.physical else "; no hardware seen, so no speeds"),
    }
    for label, fact in facts.items():
        if fact:
            _line(f"  {label:19} ", fact)
    kernels = {f"kernel {kernel}": status for kernel, status in found.kernels.items()}
    kernels |= {f"hash kernel {kernel}": status for kernel, status in found.hash_kernels.items()}
    for label, status in {**found.capabilities, **kernels}.items():
        notes = [_speeds(status), status.reason]
        if status.evidence not in (None, found.evidence):
            notes.append(f"evidence: {status.evidence.value}")
        _line(f"  {label.replace('_', ' '):19} {status.state.value:7} ", "; ".join(filter(None, notes)))
    _line(f"  {'auto picks':19} ", found.auto_kernel or "nothing")


def _speeds(status: "Status") -> str:
    if status.to_host_gb_per_s is None:
        return ""
    return f"{status.to_host_gb_per_s:.1f} GB/s to host, {status.to_device_gb_per_s:.1f} to device"


def _line(head: str, text: str) -> None:
    """Text comes from drivers and settings too, so control characters never reach the terminal."""
    head, text = one_line(head), one_line(text)
    indent = " " * min(len(head), _COLUMNS // 2)
    print(textwrap.fill(text, _COLUMNS, initial_indent=head, subsequent_indent=indent) or head.rstrip())
