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

import checkout_site

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / "build" / "wheels"
# What the steps import, and the distribution that holds each.
NEEDS = {"torch": "torch", "msgspec": "msgspec", "xxhash": "xxhash", "yaml": "pyyaml"}
TOTAL_S = 465
VLLM_S = 1200
"""On top of that, as it starts six servers in turn."""
STOP_S = 12
LOG_CHARACTERS_KEPT = 4000

Report = dict[str, Any]


def lay_out(site: Path, name: str) -> dict[str, str]:
    """Make `site` an install of this checkout. Returns how the build of each native library went."""
    shutil.copy(ROOT / "tests" / "engine" / "rig.py", site / "engine_rig.py")
    shutil.copy(ROOT / "ci" / "hardware_steps.py", site)
    shutil.copytree(ROOT / "ci" / "benchmarks", site / "benchmarks")
    return checkout_site.lay_out(ROOT, site, name)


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
            process.terminate()  # A step's servers have sessions of their own, so it must stop them itself.
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_S)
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


def check(site: Path, name: str, options: argparse.Namespace, report: Report) -> str | None:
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
        ("benchmark", 200, ["hardware_steps", "benchmark", name, str(options.size_mib)]),
        ("restores", 200, ["hardware_steps", "restores", name, str(options.tokens)]),
        *[("vLLM", VLLM_S, ["hardware_steps", "serving", name, str(options.tokens)])] * options.vllm,
    ):
        deadline += VLLM_S if step == "vLLM" else 0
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


def table(report: Report) -> list[str]:
    """The steps' tables as one. Each begins with the same two lines."""
    results = (step.get("result", {}) for step in report.get("steps", {}).values())
    tables = [result["table"] for result in results if "table" in result]
    return [*tables[0][:2], *(line for lines in tables for line in lines[2:])] if tables else []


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
    parser.add_argument("--tokens", type=int, help="of a long hit (32768, or 1024 on cpu)")
    parser.add_argument("--no-vllm", dest="vllm", action="store_false", help="leave out the step under vLLM")
    arguments = parser.parse_args()
    if arguments.tokens is None:
        arguments.tokens = 1024 if arguments.platform == "cpu" else 32768
    if arguments.tokens <= 0 or arguments.tokens % 256:
        parser.error(f"--tokens is {arguments.tokens}; give whole chunks of 256")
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
        failure = check(Path(site), arguments.platform, arguments, report)
    report = without_private({"passed": failure is None, "failure": failure, **report}, Path(site))
    target.write_text(json.dumps(report, indent=1) + "\n")
    print(*table(report), sep="\n")
    print(f"The report is {target}")
    print("Every step passed" if failure is None else f"FAILED: {failure}")
    return 0 if failure is None else 1


if __name__ == "__main__":
    sys.exit(main())
