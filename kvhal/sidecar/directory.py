"""Asks the sidecar what it holds. A scheduler needs nothing more of it."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from kvhal.sidecar import protocol
from kvhal.sidecar.link import Link, close_all

log = logging.getLogger(__name__)

_RETRY_S = 0.5


class SidecarDirectory:
    """A `Directory`. A sidecar that is absent holds nothing, and finding that out costs no time.

    One that stalls costs one time-out; a thread then watches for it to answer, and nobody else asks.
    """

    name = "sidecar"
    host_local = True

    def __init__(self, path: Path, timeout_s: float) -> None:
        self._path = path
        self._timeout_s = timeout_s
        self._idle: list[Link] = []
        self._stalled = threading.Lock()
        self._closed = False

    @property
    def readable(self) -> bool:
        return not (self._stalled.locked() or self._closed)

    def locate(self, keys: Sequence[bytes]) -> list[str | None]:
        try:
            if keys and self.readable:
                return self._ask(keys)
        except TimeoutError:
            if self._stalled.acquire(blocking=False):
                log.warning("The sidecar at %s does not answer; it is passed over until it does", self._path)
                threading.Thread(target=self._await_answer, name="kvhal-sidecar-probe", daemon=True).start()
        except OSError as error:
            log.debug("No look-up in the sidecar at %s: %s", self._path, error)
        return [None] * len(keys)

    def close(self) -> None:
        self._closed = True
        close_all(self._idle)

    def _ask(self, keys: Sequence[bytes]) -> list[str | None]:
        # A kept link may be to a sidecar that has since been restarted.
        with contextlib.suppress(IndexError):
            while True:
                link = self._idle.pop()
                with contextlib.suppress(ConnectionError):
                    return self._ask_on(link, keys)
        return self._ask_on(Link(self._path, self._timeout_s), keys)

    def _ask_on(self, link: Link, keys: Sequence[bytes]) -> list[str | None]:
        try:
            tiers = link.ask(
                protocol.Locate(list(keys), self._timeout_s * protocol.WAIT_SHARE), protocol.Located
            ).tiers
        except BaseException:
            link.close()
            raise
        self._idle.append(link)
        return tiers

    def _await_answer(self) -> None:
        while not self._closed:
            try:
                self._ask([])
            except (TimeoutError, BlockingIOError):
                time.sleep(_RETRY_S)
                continue
            except OSError:
                pass
            break
        self._stalled.release()
