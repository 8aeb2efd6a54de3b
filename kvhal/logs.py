"""Shows kvhal's log in programs that do not configure logging themselves."""

import logging
import os

from kvhal.errors import SetupError

LEVEL_VARIABLE = "KVHAL_LOG_LEVEL"
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def show_logs(default_level: str) -> None:
    """Log to standard error, unless the program has its own handler."""
    logger = logging.getLogger("kvhal")
    chosen = os.environ.get(LEVEL_VARIABLE, "").strip().upper()
    if chosen and chosen not in _LEVELS:
        raise SetupError(f"{LEVEL_VARIABLE} is {chosen!r}; use one of {', '.join(_LEVELS)}")
    if chosen or logger.level == logging.NOTSET:
        logger.setLevel(chosen or default_level)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(
            logging.Formatter("%(levelname)s %(asctime)s kvhal: %(message)s", "%m-%d %H:%M:%S")
        )
        logger.addHandler(handler)
        logger.propagate = False  # A root handler added later must not print each line again.
