"""What a request asks of the cache, in its `kv_transfer_params`. Any client can send anything there."""

import logging
from dataclasses import dataclass
from typing import Any

from kvhal.config.wording import one_line

log = logging.getLogger(__name__)

MOST_PARAMS = 64
LONGEST_TEXT = 256
"""The limit on a tag's name and on its value."""
_MOST_WARNINGS = 64
_TAG = "lmcache.tag."


@dataclass(frozen=True)
class Controls:
    saves: bool = True
    tags: tuple[tuple[str, str], ...] = ()
    """Only requests with the same tags share entries."""
    bypasses: bool = False


_DEFAULT = Controls()


class ControlReader:
    """Where it cannot tell what a client wants, it shares less: a bad value never fails a request."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def read(self, request: Any) -> Controls:
        if not (params := getattr(request, "kv_transfer_params", None)):
            return _DEFAULT
        own = params.get("kvhal", {}) if isinstance(params, dict) else None
        if not isinstance(own, dict) or max(len(params), len(own)) > MOST_PARAMS:
            return self._bypass(f"it and its kvhal entry must be objects of at most {MOST_PARAMS} keys")
        tags = []
        for key, value in params.items():
            if str(key).startswith(_TAG):
                if not isinstance(value, str | int | float) or max(len(key), len(str(value))) > LONGEST_TEXT:
                    return self._bypass(
                        f"a tag must be a number or text, of at most {LONGEST_TEXT} characters"
                    )
                tags.append((key.removeprefix(_TAG), str(value)))
            elif str(key).startswith("lmcache.") and key != "lmcache.skip_save":
                self._warn(f"{key[:LONGEST_TEXT]} in a request's kv_transfer_params has no effect in kvhal")
        for key in own.keys() - {"save"}:
            self._warn(f"kvhal.{str(key)[:LONGEST_TEXT]} in a request's kv_transfer_params has no effect")
        if not isinstance(save := own.get("save", True), bool):
            self._warn("A request was not saved, as its kvhal.save is neither true nor false")
        return Controls(save is True and not params.get("lmcache.skip_save"), tuple(sorted(tags)))

    def _bypass(self, cause: str) -> Controls:
        self._warn(f"A request bypasses the cache, as its kv_transfer_params is not valid: {cause}")
        return Controls(saves=False, bypasses=True)

    def _warn(self, message: str) -> None:
        """Each once, and only so many, so that no client can fill the log."""
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", one_line(message))
