"""An engine that holds leases and reservations in the sidecar, says so, and waits to be killed."""

import sys
import time

from kvhal.engine.transfer import Transfer
from kvhal.hal import open_device
from tests.engine.rig import Rig, tokens_of

rig = Rig(open_device("cpu"), server=sys.argv[1], transfer_mode=sys.argv[2])
rig.store(tokens_of(1, 4))
Transfer._launch = lambda *_: (print("holding", flush=True), time.sleep(600))
rig.shard.restore(tokens_of(1, 4), rig.allocate(tokens_of(1, 4)))
rig.shard.store(tokens_of(2, 4), rig.compute(tokens_of(2, 4)))
time.sleep(600)
