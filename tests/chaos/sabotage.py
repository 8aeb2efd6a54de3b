"""Defects to plant in the product, one for each check, to show that the checks can fail."""

import os
import threading

from kvhal.engine.pool import Pool
from kvhal.engine.shard import Shard
from kvhal.format import record
from kvhal.sidecar.client import SidecarHome
from kvhal.sidecar.wire import Wire
from tests.chaos import faults

FAULTS = (faults.disk_corrupted, faults.sidecar_stopped, faults.sidecar_killed)
"""Those that bring the defects out, in order."""


def plant():
    """Before any process is forked."""
    lookup, receive, lease, leaked = Shard.lookup, Wire.receive, Pool.lease, []

    def leak_and_sometimes_raise(shard, tokens):
        leaked.append((b"x" * (1 << 20), os.dup(0)))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        if len(leaked) == 5:
            raise RuntimeError("planted")
        return lookup(shard, tokens)

    def lease_for_ever(pool, key):
        if not hasattr(pool, "planted") and (entry := lease(pool, key)):
            pool.planted = entry
        return lease(pool, key)

    Shard.lookup, Pool.lease = leak_and_sometimes_raise, lease_for_ever
    record.verify = lambda *_: None
    Wire.receive = lambda wire, timeout_s, *rest: receive(wire, timeout_s and 100 * timeout_s, *rest)
    SidecarHome._lose = lambda *_: 1 / 0  # Ends the thread that would connect again.
