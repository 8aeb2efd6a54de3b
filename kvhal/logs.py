"""Shows kvhal's log in programs that do not configure logging themselves."""

import functools
import logging
import os
from logging.handlers import RotatingFileHandler
from pathlib import Path

from kvhal.config import values
from kvhal.config.peers.section import is_on
from kvhal.config.settings import LEVEL_VARIABLE, log_once
from kvhal.errors import SetupError

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_LEVEL_VARIABLES = (LEVEL_VARIABLE, "LMCACHE_LOG_LEVEL", "UCM_LOG_LEVEL")
_LEVEL_ALIASES = {"TRACE": "DEBUG", "WARN": "WARNING", "ERR": "ERROR", "FATAL": "CRITICAL", "OFF": "CRITICAL"}
_FOLDER_VARIABLE = "UCM_LOG_PATH"
_FORMAT = ("%(levelname)s %(asctime)s kvhal: %(message)s", "%m-%d %H:%M:%S")
_FILE_BYTES = 5 << 20
_OLD_FILES = 9


class _DefaultLevel(int):
    """A default level, told apart from one that the program chose, which a later default must not replace."""


class _LogFile(RotatingFileHandler):
    pass


def show_logs(default_level: str) -> None:
    """Log to standard error, unless the program has its own handler, and to UCM's log folder."""
    logger = logging.getLogger("kvhal")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter(*_FORMAT))
        logger.addHandler(handler)
        logger.propagate = False  # A root handler added later must not print each line again.
    if chosen := _chosen_level():
        logger.setLevel(chosen)
    elif logger.level == logging.NOTSET or isinstance(logger.level, _DefaultLevel):
        logger.setLevel(_DefaultLevel(getattr(logging, default_level)))
    _add_file(logger, os.getpid())


def _chosen_level() -> str | None:
    for variable in _LEVEL_VARIABLES:
        if text := values.variable(variable).upper():
            if (level := _LEVEL_ALIASES.get(text, text)) in _LEVELS:
                return level
            complaint = f"{variable} is {text!r}; use one of {', '.join(_LEVELS)}"
            if variable == LEVEL_VARIABLE:
                raise SetupError(complaint)
            log_once(f"no effect: {complaint}")
    return None


@functools.cache
def _add_file(logger: logging.Logger, process: int) -> None:
    """Each process has its own file, made with its first line, since rotating a shared one loses lines."""
    for inherited in [handler for handler in logger.handlers if isinstance(handler, _LogFile)]:
        logger.removeHandler(inherited)
    name = values.variable(_FOLDER_VARIABLE)
    if not name or not is_on(os.environ.get("UCM_LOG_TO_FILE") or True):
        return
    try:
        folder = values.path(name, Path())
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise ValueError("it cannot be written")
    except (OSError, ValueError) as error:
        logger.warning("%s has no effect (%s); give a writable folder", _FOLDER_VARIABLE, error)
        return
    handler = _LogFile(
        folder / f"kvhal-{process}.log", "a", _FILE_BYTES, _OLD_FILES, "utf-8", True, "backslashreplace"
    )
    handler.setFormatter(logging.Formatter(*_FORMAT))
    logger.addHandler(handler)
