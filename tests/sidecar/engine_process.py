"""An engine whose copies wait, with their leases held. Each line of its input is a command."""

import os
import sys
import threading

from kvhal.engine.transfer import Transfer
from kvhal.hal import open_device
from tests.engine.rig import WAIT_S, Rig, tokens_of

rig, first = Rig(open_device("cpu"), server=sys.argv[1], transfer_mode=sys.argv[2]), tokens_of(1, 4)
while rig.store(first).failure:
    pass
rig.cache.flush()
print("stored", flush=True)
launch, resumed, name = Transfer._launch, threading.Event(), 1
Transfer._launch = lambda *arguments: resumed.wait() and launch(*arguments)
for command in map(str.strip, sys.stdin):
    if command in ("transfer", "store"):
        resumed.clear()
        name += 1
        computed, tables = rig.compute(tokens_of(name, 4)), rig.allocate(first)
        storing = rig.shard.store(tokens_of(name, 4), computed)
        restoring = command == "transfer" and rig.shard.restore(first, tables)
    elif command == "resume":
        resumed.set()
        stored, restored = storing.result(WAIT_S), restoring.result(WAIT_S)
        whole = stored.failure is None and restored.tokens == len(first)
        print("right" if whole and rig.holds([(first, tables, restored)]) else "wrong", flush=True)
    elif command.startswith("fork") and not os.fork():
        if command == "fork and close":
            rig.cache.close()
        print("forked", flush=True)
        if command == "fork" and sys.stdin.readline():
            print("alive", flush=True)
        os._exit(0)
