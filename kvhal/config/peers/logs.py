"""Peers' variables for the log."""

import os
from pathlib import Path

from kvhal.config import values
from kvhal.config.peers.section import is_on

LEVEL_VARIABLES = ("LMCACHE_LOG_LEVEL", "UCM_LOG_LEVEL")
FOLDER_VARIABLE = "UCM_LOG_PATH"
LEVEL_NAMES = {"TRACE": "DEBUG", "WARN": "WARNING", "ERR": "ERROR", "FATAL": "CRITICAL", "OFF": "CRITICAL"}


def folder() -> Path | None:
    """Raises `ValueError` for a value that is not a path."""
    name = os.environ.get(FOLDER_VARIABLE, "").strip()
    return values.path(name, Path()) if name and is_on(os.environ.get("UCM_LOG_TO_FILE") or True) else None
