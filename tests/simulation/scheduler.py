"""Threads, processes, locks and clocks that run in an order fixed by a seed.

Each thread is a greenlet. A step runs one thread until its next lock, wait, send or call of a tier.
"""

import heapq
import itertools
import math
import random
import traceback
import zlib
from collections import deque

from greenlet import GreenletExit, getcurrent, greenlet

STEP_S = 5e-6
"""The virtual time that a step takes. Otherwise time passes only while every thread waits."""


class Violation(Exception):
    def __init__(self, check, detail):
        super().__init__(f"{check}: {detail}")
        self.check = check


class Process:
    def __init__(self, name):
        self.name = name
        self.threads = []
        self.parked = []
        """The threads that would run if the process were not stopped."""
        self.stopped = self.dead = False
        self.thread_start_odds = 1.0


class Thread(greenlet):
    def __init__(self, scheduler, process, name, target):
        super().__init__(parent=scheduler.hub)
        self.scheduler, self.process, self.target = scheduler, process, target
        self.name = f"{process.name}/{name}"
        self.wait_number = 0
        self.ended = Signal(scheduler)

    def run(self):
        try:
            self.target()
        except Violation as violation:
            self.scheduler.violation = self.scheduler.violation or violation
        except Exception:  # noqa: BLE001 - it becomes the episode's failure
            self.scheduler.fail("exception", f"in {self.name}\n{traceback.format_exc()}")
        finally:
            self.target = None
            self.process.threads.remove(self)
            self.ended.wake_all()

    def stack(self):
        frames = traceback.extract_stack(self.gr_frame) if self.gr_frame else []
        return f"{self.name}: " + " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames)


class Scheduler:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.hub = getcurrent()
        self.now_s = 0.0
        self.wall_offset_s = 1.8e9
        self.steps = 0
        self.trace = 0
        """A checksum of which thread ran in each step, and when."""
        self.violation = None
        self.ended = False
        self.current = None
        self.preemption_odds = 0.0
        """How often a thread that could go on loses the processor for some milliseconds."""
        self._stickiness = self.random.choice([0.0, 0.5, 0.9])
        self._runnable, self._timers, self._threads = [], [], []
        self._next = None
        self._numbers = itertools.count()

    def run(self, script, after_step):
        """Until `script`, which is a thread, ends. Raises the first `Violation`."""
        main, runnable, timers = self.spawn(Process("world"), "script", script), self._runnable, self._timers
        try:
            while not main.dead and self.violation is None:
                if not runnable:
                    self.now_s = max(self.now_s, timers[0][0])
                while timers and timers[0][0] <= self.now_s:
                    heapq.heappop(timers)[2]()
                if runnable:
                    self._step()
                    after_step()
        finally:
            self.ended = True
            for thread in self._threads:
                self.current = thread
                thread.throw()
        if self.violation is not None:
            raise self.violation

    def _step(self):
        thread, self._next = self._next, None
        if thread not in self._runnable:
            thread = self._runnable[int(self.random.random() * len(self._runnable))]
        self._runnable.remove(thread)
        self.steps += 1
        self.now_s += STEP_S
        self.trace = zlib.crc32(f"{thread.name}{self.now_s.hex()}".encode(), self.trace)
        self.current = thread
        thread.switch()

    def fail(self, check, detail):
        """End the episode after this step. It does not raise, as the product might swallow that."""
        if not self.ended:
            self.violation = self.violation or Violation(check, detail)

    def spawn(self, process, name, target, *, at_once=False):
        thread = Thread(self, process, name, target)
        if not self.ended:
            process.threads.append(thread)
            self._threads.append(thread)
            self._make_runnable(thread)
            self._next = thread if at_once else self._next
        return thread

    def call_at(self, time_s, callback):
        heapq.heappush(self._timers, (time_s, next(self._numbers), callback))

    def switch(self):
        """Let any other thread run."""
        if self.ended:
            return
        if (draw := self.random.random()) < self.preemption_odds:
            self.sleep(self.random.expovariate(1 / 0.02))
            return
        self._make_runnable(self.current)
        self._next = self.current if draw < self._stickiness else None
        self.hub.switch()

    def sleep(self, seconds):
        self.block([], seconds)

    def block(self, waiters, timeout_s):
        """Until `wake` is called with the entry that this adds to `waiters`. False after `timeout_s`."""
        if self.ended:
            raise GreenletExit
        waiters.append(entry := (self.current, self.current.wait_number))
        if timeout_s is not None and timeout_s != math.inf:
            self.call_at(self.now_s + timeout_s, lambda: self.wake(entry))
        self.hub.switch()
        if timed_out := entry in waiters:
            waiters.remove(entry)
        return not timed_out

    def wake(self, entry):
        thread, number = entry
        if thread.wait_number == number:
            thread.wait_number += 1
            self._make_runnable(thread)

    def stop(self, process):
        process.stopped = True
        process.parked += [thread for thread in self._runnable if thread.process is process]
        self._runnable[:] = [thread for thread in self._runnable if thread.process is not process]

    def resume(self, process):
        if not process.dead:
            self._runnable += process.parked
            process.stopped, process.parked = False, []

    def _make_runnable(self, thread):
        (thread.process.parked if thread.process.stopped else self._runnable).append(thread)


class Signal:
    """What threads wait on until some state changes."""

    def __init__(self, scheduler):
        self._scheduler, self._waiters = scheduler, []

    def wait(self, timeout_s=None):
        return self._scheduler.block(self._waiters, timeout_s)

    def wait_for(self, predicate, timeout_s=None):
        deadline = self._scheduler.now_s + (math.inf if timeout_s is None else timeout_s)
        while not (result := predicate()) and self._scheduler.now_s < deadline:
            self.wait(deadline - self._scheduler.now_s)
        return result

    def wake_all(self):
        while self._waiters:
            self._scheduler.wake(self._waiters.pop())


class Lock:
    reentrant = False

    def __init__(self, scheduler):
        self._scheduler, self._freed = scheduler, Signal(scheduler)
        self.owner, self._depth = None, 0
        self.releases = 0

    def acquire(self, blocking=True, timeout=-1):
        scheduler = self._scheduler
        scheduler.switch()
        if self.owner is not None and not (self.reentrant and self.owner is scheduler.current):
            patience_s = 0 if not blocking else None if timeout < 0 else timeout
            if not self._freed.wait_for(lambda: self.owner is None or scheduler.ended, patience_s):
                return False
        self.owner = scheduler.current
        self._depth += 1
        return True

    def release(self, *_):
        self._depth -= 1
        if not self._depth:
            self.owner = None
            self.releases += 1
            self._freed.wake_all()
            if self._scheduler.random.random() < 0.25:  # What follows a critical section may race too.
                self._scheduler.switch()

    def locked(self):
        return self.owner is not None

    __enter__, __exit__ = acquire, release


class Condition(Lock, Signal):
    reentrant = True

    def __init__(self, scheduler):
        Lock.__init__(self, scheduler)
        Signal.__init__(self, scheduler)

    def wait(self, timeout=None):
        self._require_owner()
        depth, self._depth, self.owner = self._depth, 0, None
        self.releases += 1
        self._freed.wake_all()
        notified = Signal.wait(self, timeout)
        self._freed.wait_for(lambda: self.owner is None)
        self._depth, self.owner = depth, self._scheduler.current
        return notified

    def notify_all(self):
        self._require_owner()
        self.wake_all()

    def _require_owner(self):
        if self.owner is not self._scheduler.current and not self._scheduler.ended:
            raise RuntimeError("the condition's lock is not held")


class Event:
    def __init__(self, scheduler):
        self._scheduler, self._signal, self._set = scheduler, Signal(scheduler), False

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        self._signal.wake_all()

    def wait(self, timeout=None):
        self._scheduler.switch()
        return self._signal.wait_for(self.is_set, timeout)


class SimpleQueue:
    def __init__(self, scheduler):
        self._signal, self._items = Signal(scheduler), deque()

    def put(self, item):
        self._items.append(item)
        self._signal.wake_all()

    def get(self):
        self._signal.wait_for(lambda: self._items)
        return self._items.popleft()
