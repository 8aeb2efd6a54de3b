"""How much host memory the pool may take."""

import contextlib
import os
from pathlib import Path

from kvhal.config.values import format_size
from kvhal.errors import SetupError

# By default most of what is spare is left to the engine, and to a device that shares the host's memory.
_DEFAULT_SHARE = 4
_LARGEST_DEFAULT_BYTES = 32 << 30


def pool_size(memory_size: int | None, engines_on_host: int, available_bytes: int) -> int:
    """One engine's share. A pool that the host cannot hold is refused, not left to be killed."""
    if memory_size is None:
        return min(available_bytes // _DEFAULT_SHARE, _LARGEST_DEFAULT_BYTES) // engines_on_host
    # Other engines may have taken their shares already, so only this one's can be checked.
    if (share := memory_size // engines_on_host) > available_bytes:
        raise SetupError(
            f"memory_size is {format_size(memory_size)}, of which this process needs {format_size(share)}, "
            f"but only {format_size(available_bytes)} of host memory is available; lower it, or leave it out"
        )
    return share


def available_host_bytes(proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The least of the host's spare memory and the room under each control group above this process."""
    spare = [_field(proc / "meminfo", "MemAvailable:") << 10 or _free_bytes()]
    for line in _lines(proc / "self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, names = cgroups, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top, names = (
                cgroups / "memory",
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            )
        else:
            continue
        for folder in (top / part for part in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents)):
            with contextlib.suppress(OSError, ValueError):  # No such group here, or no limit ("max").
                limit, used = (int((folder / name).read_text()) for name in names[:2])
                spare.append(limit - used + _field(folder / "memory.stat", names[2]))
    return max(min(spare), 0)


def _free_bytes() -> int:
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _field(file: Path, name: str) -> int:
    rows = (line.split() for line in _lines(file))
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def _lines(file: Path) -> list[str]:
    """Sandboxes leave some of these files out."""
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []
