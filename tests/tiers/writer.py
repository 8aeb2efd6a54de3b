"""One process that uses a shared folder: `python -m tests.tiers.writer FOLDER MODE NAME COUNT`."""

import hashlib
import signal
import sys
import time
from pathlib import Path

from kvhal.format import record
from kvhal.tiers.disk import DiskTier
from kvhal.tiers.tier import Recency

LIMIT_BYTES = 8 << 20
PAYLOAD_BYTES = 128 << 10
RECORD_BYTES = record.record_bytes(PAYLOAD_BYTES)


def key_of(name):
    return hashlib.sha384(str(name).encode()).digest()


def write(tier, name, filler=1):
    slot = memoryview(bytearray([filler]) * RECORD_BYTES)
    record.seal(slot, key_of(name), PAYLOAD_BYTES, b"{}")
    return tier.write(key_of(name), slot, Recency(time.time_ns(), 0))


def read(tier, key):
    """False for a miss. Anything but that or a whole record raises."""
    slot = memoryview(bytearray(RECORD_BYTES))
    if (size_bytes := tier.read(key, slot)) is not None:
        record.verify(slot[:size_bytes], key, PAYLOAD_BYTES)
    return size_bytes is not None


def main(folder, mode, name, count):
    tier, successes = DiskTier(Path(folder), LIMIT_BYTES), 0
    tier.prepare()
    print(flush=True)
    sys.stdin.readline()
    for number in range(int(count)):
        if mode == "dying":
            tier._fill = lambda *_: signal.raise_signal(signal.SIGKILL)
        if mode in ("distinct", "dying"):
            successes += write(tier, (name, number))
        else:
            if number % 2:
                tier.delete(key_of("shared"))
            successes += write(tier, "shared", filler=int(name))
    tier.close()
    print(successes)


if __name__ == "__main__":
    main(*sys.argv[1:])
