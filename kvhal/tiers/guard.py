"""Runs a tier on threads of its own, so that no fault in it can hold up a caller beyond the time-out."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import TypeVar

from kvhal.config import Settings
from kvhal.errors import SetupError
from kvhal.format.record import KEY_BYTES
from kvhal.stats import Stats
from kvhal.tiers.disk import DiskTier
from kvhal.tiers.registry import open_remote
from kvhal.tiers.striped import StripedTier
from kvhal.tiers.tier import Recency, Tier
from kvhal.workers import Workers

log = logging.getLogger(__name__)

Result = TypeVar("Result")

READS_AT_ONCE = 4
_LOOK_UPS_AT_ONCE = 4
_FAILURES_TO_TRIP = 3
RETRY_S = 1.0


class TierDownError(OSError):
    """The tier is failing, so it was not asked."""


class Breaker:
    """Trips after a run of failures, and logs only the changes."""

    def __init__(self, what: str, consequence: str) -> None:
        self._what, self._consequence = what, consequence
        self._lock = threading.Lock()
        self._failures = 0
        self._retry_at = 0.0

    @property
    def tripped(self) -> bool:
        return self._failures >= _FAILURES_TO_TRIP

    @property
    def resting(self) -> bool:
        return self.tripped and time.monotonic() < self._retry_at

    def failed_within(self, seconds: float) -> bool:
        """With no success since. The rest after a failure does not count."""
        return bool(self._failures) and time.monotonic() < self._retry_at + seconds

    def fail(self, cause: object, *, at_once: bool = False) -> None:
        with self._lock:
            was_tripped = self.tripped
            self._failures += _FAILURES_TO_TRIP if at_once else 1
            self._retry_at = time.monotonic() + RETRY_S
            if not was_tripped:
                log.warning(
                    "%s failed: %s%s", self._what, cause, f". {self._consequence}" if self.tripped else ""
                )

    def succeed(self) -> None:
        with self._lock:
            if self.tripped:
                log.info("%s works again", self._what)
            self._failures = 0


class GuardedTier:
    """Reading and writing trip apart: a full disk still serves what it holds."""

    def __init__(self, tier: Tier, timeout_s: float, stats: Stats) -> None:
        self.tier = tier
        self.name = tier.name
        self.host_local = tier.host_local
        self._timeout_s = timeout_s
        self._stats = stats
        self.readers = Workers(f"kvhal-{tier.name}-read", READS_AT_ONCE)
        self.verifiers = Workers(f"kvhal-{tier.name}-verify", READS_AT_ONCE)
        """Apart from the readers, so that the tier is never idle while a record is hashed."""
        # A new request's look-up does not queue behind the reads of other requests.
        self._askers = Workers(f"kvhal-{tier.name}-ask", _LOOK_UPS_AT_ONCE)
        self.writer = Workers(f"kvhal-{tier.name}-write", 1)
        self._reading = Breaker(f"Reading the {tier.name} tier", "It is passed over until it answers again.")
        self._writing = Breaker(f"Writing the {tier.name} tier", "Saves to it stop until it works again.")
        self._probing = threading.Lock()
        self._probe_keys: Sequence[bytes] = [bytes(KEY_BYTES)]
        self._change_began: float | None = None
        self._closed = threading.Event()

    def prepare(self) -> None:
        def prepare() -> None:
            with self._watched():
                self.tier.prepare()

        try:
            self.writer.submit(prepare).result(self._timeout_s)
        except SetupError:
            raise
        except Exception as error:  # noqa: BLE001 - a tier that is down at the start may come up later
            self._writing.fail(str(error) or f"no answer in {self._timeout_s:g} s", at_once=True)

    @property
    def healthy(self) -> bool:
        return self.readable and self.writable and not self._writing.tripped

    @property
    def readable(self) -> bool:
        return not (self._closed.is_set() or self._reading.tripped)

    @property
    def writable(self) -> bool:
        """A write that hangs counts as failing, so that only the first stores wait for it."""
        began = self._change_began
        if began is not None and time.monotonic() - began >= self._timeout_s:
            self._writing.fail(f"no answer in {self._timeout_s:g} s", at_once=True)
        return not self._writing.resting

    @property
    def worth_waiting_for(self) -> bool:
        """A write that fails slowly frees its place in the queue, but that is no progress."""
        return self.writable and not self._writing.failed_within(self._timeout_s)

    def locate(self, keys: Sequence[bytes], timeout_s: float | None = None) -> list[str | None]:
        """The tier's name for each key that it holds, within the time-out. Failing, it holds none."""
        if keys and self.readable:
            answer = self._ask(self._askers, keys)
            try:
                return [self.name if held else None for held in answer.result(timeout_s or self._timeout_s)]
            except FutureTimeoutError:
                if answer.cancel() or not answer.done():
                    self.report_stall(keys)
            except Exception:  # noqa: BLE001 - `_try` has logged and counted it
                pass
        return [None] * len(keys)

    def report_stall(self, keys: Sequence[bytes]) -> None:
        """The probe asks for the same keys, as a store's other nodes may well answer."""
        self._probe_keys = keys
        self._fail(self._reading, f"no answer in {self._timeout_s:g} s", at_once=True)

    def read(self, key: bytes, into: memoryview) -> int | None:
        """Call this from a job on `readers`."""
        if not self.readable:
            raise TierDownError(f"the {self.name} tier is down")
        return self._try(self._reading, lambda: self.tier.read(key, into))

    # Call these from jobs on `writer`. They never raise.

    def write(self, key: bytes, record: memoryview, recency: Recency) -> bool:
        return bool(self._change(lambda: self.tier.write(key, record, recency)))

    def delete(self, key: bytes) -> None:
        self._change(lambda: self.tier.delete(key))

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool] | None:
        # It can succeed on a full disk, so it says nothing of whether writes work again.
        return self._change(lambda: self.tier.touch(uses), proves_health=False)

    def close(self) -> None:
        self._closed.set()
        self.tier.close()
        for workers in (self._askers, self.readers, self.verifiers, self.writer):
            workers.close()

    def _fail(self, breaker: Breaker, cause: object, *, at_once: bool = False) -> None:
        self._stats.add(f"tier_errors.{self.name}")
        breaker.fail(cause, at_once=at_once)
        if self._reading.tripped and self._probing.acquire(blocking=False):
            threading.Thread(target=self._probe, name=f"kvhal-{self.name}-probe", daemon=True).start()

    def _probe(self) -> None:
        """Finds out when the tier answers again, so that no request pays for that."""
        answer: Future[list[bool]] | None = None
        while not self._closed.wait(RETRY_S):
            if not self._reading.tripped:
                self._probing.release()
                # A failure just before the release found a probe running, and started none.
                if not (self._reading.tripped and self._probing.acquire(blocking=False)):
                    return
            elif answer is None or answer.done():
                with contextlib.suppress(RuntimeError):  # Closed since.
                    # It needs a free thread of both kinds: while all of either hang, the tier serves nothing.
                    answer = self._askers.submit(lambda: self._ask(self.readers, self._probe_keys).result())

    def _ask(self, workers: Workers, keys: Sequence[bytes]) -> "Future[list[bool]]":
        return workers.submit(lambda: self._try(self._reading, lambda: self.tier.contains(keys)))

    def _change(self, operation: Callable[[], Result], *, proves_health: bool = True) -> Result | None:
        if not self.writable:
            return None
        try:
            with self._watched():
                return self._try(self._writing, operation, proves_health)
        except Exception:  # noqa: BLE001 - `_try` has logged and counted it
            return None

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._change_began = time.monotonic()
        try:
            yield
        finally:
            self._change_began = None

    def _try(self, breaker: Breaker, operation: Callable[[], Result], proves_health: bool = True) -> Result:
        try:
            result = operation()
        except Exception as error:
            self._fail(breaker, error)
            raise
        if proves_health:
            breaker.succeed()
        return result


def open_tiers(settings: Settings, stats: Stats) -> list[GuardedTier]:
    """The configured tiers, the nearest first. Look-ups need nothing more; writers call `prepare`."""
    tiers: list[Tier] = []
    if folders := sorted(settings.disk_path):
        share = settings.disk_size and max(1, settings.disk_size // len(folders))
        disks = [DiskTier(folder, share, settings.disk_direct) for folder in folders]
        tiers.append(StripedTier(disks) if len(disks) > 1 else disks[0])
    if settings.remote_url:
        tiers.append(open_remote(settings.remote_url, settings.timeout))
    return [GuardedTier(tier, settings.timeout, stats) for tier in tiers]
