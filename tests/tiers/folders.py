import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def used_bytes(folder):
    """By du, which takes no snapshot: so under the folder's lock, while no file comes or goes."""
    with open(folder / "kvhal-v1/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        return int(subprocess.check_output(["du", "--summarize", "--block-size=1", folder]).split()[0])


def run_with_own_mounts(module, *arguments):
    """The last argument is an empty folder, on which the module may mount a tmpfs."""
    private = ["unshare", "--map-root-user", "--mount"]
    trial = [*private, "mount", "-t", "tmpfs", "tmpfs", arguments[-1]]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("this system lets no user mount a tmpfs in a private namespace")
    command = [*private, sys.executable, "-m", module, *arguments]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
