import fcntl
import subprocess


def used_bytes(folder):
    """By du, which takes no snapshot: so under the folder's lock, while no file comes or goes."""
    with open(folder / "kvhal-v1/ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        return int(subprocess.check_output(["du", "--summarize", "--block-size=1", folder]).split()[0])
