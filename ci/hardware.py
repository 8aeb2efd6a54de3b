"""The hardware lane: checks this checkout on a real device, and writes one report.

It runs in the Python that is there, with no network. It installs nothing: kvhal is laid out in a temporary
folder. This file needs only the standard library, and each step is a process with a deadline.
"""

import argparse
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import native_build

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "build" / "wheels"
PACKAGES = ("kvhal", "backends/kvhal_backends", "kernels/kvhal_kernels")
# What the steps import, and the distribution that holds each.
NEEDS = {"torch": "torch", "msgspec": "msgspec", "xxhash": "xxhash", "yaml": "pyyaml"}
TOTAL_S = 465
LOG_CHARACTERS_KEPT = 4000

Report = dict[str, Any]


def lay_out(site: Path, name: str) -> dict[str, str]:
    """Make `site` an install of this checkout. Returns how the build of each native library went."""
    for package in map(ROOT.joinpath, PACKAGES):
        shutil.copytree(package, site / package.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    shutil.copy(ROOT / "tests" / "engine" / "rig.py", site / "engine_rig.py")
    shutil.copy(ROOT / "ci" / "hardware_steps.py", site)
    # Python 3.10 has no TOML reader.
    project = (ROOT / "pyproject.toml").read_text()
    version = re.findall(r'^version = "(.+)"$', project, re.MULTILINE)[0]
    groups = re.findall(r'^\[project\.entry-points\."(.+)"\]\n((?:.+\n)+)', project, re.MULTILINE)
    about = site / f"kvhal-{version}.dist-info"
    (about / "extra_metadata").mkdir(parents=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: kvhal\nVersion: {version}\n")
    entry_points = "".join(f"[{group}]\n{lines}" for group, lines in groups)
    (about / "entry_points.txt").write_text(entry_points.replace('"', ""))
    libraries, notes = native_build.build_all(site / "kvhal_kernels", name)
    built = {library.name: "built" for library in libraries}
    for note in notes:
        built[f"lib{note.stem}.so"] = note.read_text("utf-8")
        note.rename(about / "extra_metadata" / note.name)
    return built


def unpack_wheels(site: Path) -> str | None:
    """Take what this Python lacks from WHEELS. Returns what is still missing, with the remedy."""
    missing = []
    for module, distribution in NEEDS.items():
        if find_spec(module) is not None:
            continue
        for wheel in sorted(WHEELS.glob("*.whl")):
            if wheel.name.lower().startswith(f"{distribution}-"):
                with suppress(zipfile.BadZipFile), zipfile.ZipFile(wheel) as archive:
                    archive.extractall(site)
        if subprocess.run(
            [sys.executable, "-c", f"import {module}"], cwd=site, capture_output=True
        ).returncode:
            missing.append(distribution)
    if "torch" in missing:
        return f"{sys.executable} has no torch; set PYTHON to the Python that holds the device's torch"
    if missing:
        return (
            f"this Python lacks {', '.join(missing)}, and build/wheels has no wheel that it can load; on a "
            "machine with a network, run `pip download --no-deps --only-binary :all: --dest build/wheels "
            f"--python-version {sys.version_info.major}.{sys.version_info.minor} "
            f"--platform manylinux2014_{platform.machine()} {' '.join(missing)}`, and bring that folder"
        )
    return None


def run_step(site: Path, name: str, arguments: list[str], limit_s: float) -> Report:
    """The step is `python -m` with those arguments, and prints its result as one line of JSON."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("KVHAL_")}
    variables["KVHAL_PLATFORM"] = name
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    step: Report = {}
    started = time.monotonic()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-m", *arguments],
            cwd=site,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            step["ending"] = f"status {process.wait(limit_s)}"
        except subprocess.TimeoutExpired:
            step["ending"] = f"stopped after {limit_s:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        other_lines = []
        for line in log:  # Vendors' libraries print too.
            try:
                step["result"] = json.loads(line[line.index('{"') :])
            except ValueError:
                other_lines.append(line)
    return {
        "passed": process.returncode == 0 and "result" in step,
        "seconds": round(time.monotonic() - started),
        **step,
        "log": "".join(other_lines)[-LOG_CHARACTERS_KEPT:],
    }


def check(site: Path, name: str, size_mib: int, report: Report) -> str | None:
    """Fills in the report. Returns why the lane fails, if it does."""
    deadline = time.monotonic() + TOTAL_S
    if missing := unpack_wheels(site):
        return missing
    report["native"] = lay_out(site, name)
    steps = report["steps"] = {}
    # Each has a limit of its own too, so that one that hangs leaves time for the rest.
    for step, limit_s, arguments in (
        ("probe", 120, ["kvhal", "probe", "--json"]),
        ("conformance", 200, ["kvhal", "conform", "--json"]),
        ("round trip", 100, ["hardware_steps", "round_trip", name]),
        ("benchmark", 200, ["hardware_steps", "benchmark", name, str(size_mib)]),
    ):
        done = steps[step] = run_step(
            site, name, arguments, max(0, min(limit_s, deadline - time.monotonic()))
        )
        print(f"{step:14}{'passed' if done['passed'] else 'FAILED':8}{done['seconds']:4} s", flush=True)
        if step == "probe" and "result" in done:
            found = done["result"]["platforms"].get(name)
            if found is None or found["device"] is None:
                return "; ".join(done["result"]["problems"]) or f"there is no {name} device"
            report["physical"] = found["device"]["physical"]
    if report.get("physical") is False:
        return f"no hardware was seen behind the {name} runtime"
    failed = [step for step, done in steps.items() if not done["passed"]]
    return f"{' and '.join(failed)} failed" if failed else None


def without_private(report: Report, site: Path) -> Any:
    """Drop what names this machine or its user: device identities, the host's name and private folders."""
    folders = {site: "<site>", ROOT: "<checkout>", Path(sys.prefix): "<python>", Path.home(): "~"}
    private = {str(folder): label for folder, label in folders.items() if folder != folder.parent}
    private |= dict.fromkeys(_identities(report), "<device>")
    private[platform.node()] = "<host>"

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(part) for key, part in value.items() if key != "identity"}
        if isinstance(value, list):
            return [clean(part) for part in value]
        # Only messages and paths are searched, as a host may be named like a platform or a kernel.
        if isinstance(value, str) and re.search(r"[\s/]", value):
            for text in sorted(filter(None, private), key=len, reverse=True):
                value = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", private[text], value)
        return value

    return clean(report)


def _identities(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from [part] if key == "identity" else _identities(part)


def commit() -> str | None:
    with suppress(OSError):
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
        )
        return described.stdout.strip() or None
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform")
    parser.add_argument("--size-mib", type=int, default=256, help="of a copy in the benchmark (%(default)s)")
    arguments = parser.parse_args()
    target = Path(os.environ.get("OUT") or ROOT / "build", f"kvhal-{arguments.platform}-report.json")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text("")  # Now, so that no old report is mistaken for this run's.
    except OSError as error:
        parser.error(f"cannot write {target} ({error.strerror}); set OUT to a folder for the report")
    report: Report = {
        "platform": arguments.platform,
        "commit": commit(),
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    with tempfile.TemporaryDirectory(prefix="kvhal-hardware-") as site:
        failure = check(Path(site), arguments.platform, arguments.size_mib, report)
    report = {"passed": failure is None, "failure": failure, **report}
    target.write_text(json.dumps(without_private(report, Path(site)), indent=1) + "\n")
    print(f"The report is {target}")
    print("Every step passed" if failure is None else f"FAILED: {failure}")
    return 0 if failure is None else 1


if __name__ == "__main__":
    sys.exit(main())
