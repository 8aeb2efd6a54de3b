"""A remote store in this process, which a test can stop, break and slow down."""

import threading
import time
from collections import Counter

from kvhal.tiers import Tier

OPERATIONS = ("contains", "read", "write", "touch", "delete")


class Remote:
    url = "remote://store"

    def __init__(self):
        self.records, self.ranks = {}, {}
        self.keys_sent, self.calls = Counter(), Counter()
        self.delays_s = {}
        self.dead = False
        self._running = {name: threading.Event() for name in OPERATIONS}
        self.resume()

    def stop(self, *operations):
        for name in operations or OPERATIONS:
            self._running[name].clear()

    def resume(self):
        for event in self._running.values():
            event.set()

    def client(self):
        return _Client(self)

    def serve(self, operation, keys):
        self.calls[operation] += 1
        self.keys_sent[operation] += keys
        self._running[operation].wait()
        if delay_s := self.delays_s.get(operation):
            time.sleep(delay_s)
        if self.dead:
            raise ConnectionRefusedError("the store is dead")


class _Client(Tier):
    name = "remote"

    def __init__(self, remote):
        self._remote = remote

    def prepare(self):
        pass

    def contains(self, keys):
        self._remote.serve("contains", len(keys))
        return [key in self._remote.records for key in keys]

    def read(self, key, into):
        if (record := self._remote.records.get(key)) is None:
            return None
        self._remote.serve("read", 1)
        if len(record) == len(into):
            into[:] = record
        return len(record)

    def write(self, key, record, recency):
        self._remote.serve("write", 1)
        self._remote.records[key], self._remote.ranks[key] = bytes(record), recency.rank
        return True

    def touch(self, uses):
        self._remote.serve("touch", len(uses))
        self._remote.ranks.update((key, use.rank) for key, use in uses if key in self._remote.records)
        return [key in self._remote.records for key, _ in uses]

    def delete(self, key):
        self._remote.serve("delete", 1)
        self._remote.records.pop(key, None)
