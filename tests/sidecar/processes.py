"""What /proc shows of the processes that a test started in a session of their own."""

import contextlib
import os
import socket
from pathlib import Path


def living(session):
    """The command line of each, by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, _, _, its_session, *_ = (folder / "stat").read_text().rpartition(")")[2].split()
            if int(its_session) == session and state != "Z":
                found[int(folder.name)] = (folder / "cmdline").read_text(errors="replace")
    return found


def private_sidecars(session):
    return [process for process, command in living(session).items() if "private_process" in command]


def open_files(process):
    """Each as /proc names it, such as `socket:[7]` or a path."""
    names = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(OSError):
            names += [os.readlink(link)] if int(link.name) > 2 else []
    return names


def is_free(address):
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
        probe.bind(address)
        return True
    return False
