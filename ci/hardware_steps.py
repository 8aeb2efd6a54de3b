"""The steps of hardware.py that no `kvhal` command can run without more packages."""

import sys
import tempfile
import traceback
from pathlib import Path

import msgspec
from engine_rig import round_trip as run_round_trip

from kvhal.bench.kernels import measure_kernels
from kvhal.hal import UnavailableError, kernel_names, load_kernel, open_device


def round_trip(platform: str) -> tuple[object, bool]:
    """Through the engine and the disk tier: as `auto` chooses, then on each kernel that works."""
    device = open_device(platform)
    used: dict[str, list[str]] = {}
    refusals: dict[str, str] = {}
    failures: dict[str, str] = {}
    for transfer in ("auto", *(name for name in kernel_names() if load_kernel(device, name)[1].works)):
        try:
            with tempfile.TemporaryDirectory(prefix="kvhal-tier-") as folder:
                used[transfer] = sorted(run_round_trip(device, Path(folder), transfer=transfer))
        except UnavailableError as refusal:  # A kernel need not take every layout, but some kernel must.
            (failures if transfer == "auto" else refusals)[transfer] = str(refusal)
        except Exception:  # noqa: BLE001 - one kernel's fault must not hide the others
            failures[transfer] = traceback.format_exc()
    return {"kernels_used": used, "refusals": refusals, "failures": failures}, not failures


def benchmark(platform: str, size_mib: str) -> tuple[object, bool]:
    report = measure_kernels(open_device(platform), size_bytes=int(size_mib) << 20, threads=1, rounds=5)
    return report, not report.failures


if __name__ == "__main__":
    result, passed = {"round_trip": round_trip, "benchmark": benchmark}[sys.argv[1]](*sys.argv[2:])
    print(msgspec.json.encode(result).decode(), flush=True)
    sys.exit(0 if passed else 1)
