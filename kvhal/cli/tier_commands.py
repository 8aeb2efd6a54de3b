"""What `kvhal status` and `kvhal clear` share: their flags and their progress line."""

import argparse
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator

from kvhal.admin.messages import Working
from kvhal.cli.target import Target
from kvhal.cli.terminal import JSON_HELP, count_of, open_console, plain
from kvhal.config import Settings, load_settings
from kvhal.errors import SetupError
from kvhal.format.record import VERSION

_PLACES = {
    "server": "a sidecar's socket",
    "disk_path": "a disk tier's folder",
    "remote_url": "a remote store",
}
_OWN_FOLDER = f"kvhal-v{VERSION}"
_PLAIN_PROGRESS_S = 5.0


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    places = parser.add_argument_group(
        "what to work on", "Any of these replaces all three settings, so that only what is named is touched."
    )
    for key, meaning in _PLACES.items():
        places.add_argument(f"--{key.replace('_', '-')}", help=meaning)
    parser.add_argument("--timeout", help="the longest wait on a tier that makes no progress, such as 10s")
    parser.add_argument("--json", action="store_true", help=JSON_HELP)


def settings_from(arguments: argparse.Namespace) -> Settings:
    named = {key: value for key in _PLACES if (value := getattr(arguments, key)) is not None}
    if "server" in named and len(named) > 1:
        raise SetupError("a sidecar knows its own tiers; give --server alone, or name the tiers without it")
    if blank := [key for key, value in named.items() if not value.strip()]:
        raise SetupError(f"--{blank[0].replace('_', '-')} is empty; name {_PLACES[blank[0]]}")
    timeout = {} if arguments.timeout is None else {"timeout": arguments.timeout}
    settings = load_settings({**named, **timeout}, "the flags")
    if named:
        settings = dataclasses.replace(
            settings,
            server=settings.server if "server" in named else None,
            disk_path=settings.disk_path if "disk_path" in named else (),
            disk_size=None,  # It may be another folder's.
            remote_url=settings.remote_url if "remote_url" in named else None,
        )
    if not settings.shares_entries:
        raise SetupError(
            "the settings name no sidecar, folder or store; give --server, --disk-path or --remote-url. An "
            "engine with none of these keeps its records in its own memory, where no command can reach them: "
            "read its /metrics, and restart it to empty it"
        )
    for folder in settings.disk_path:
        # It would look empty, and a clear would succeed with nothing deleted.
        if folder.name == _OWN_FOLDER and not os.path.exists(folder / _OWN_FOLDER):
            raise SetupError(f"{folder} is kvhal's own subfolder; name the disk_path, {folder.parent}")
    return settings


@contextlib.contextmanager
def open_target(settings: Settings) -> Iterator[Target]:
    """Progress goes to standard error: one rewritten line on a terminal, else a line every few seconds."""
    console, said_at = open_console(stderr=True), time.monotonic()
    spinner = console.status("")

    def show(working: Working) -> None:
        nonlocal said_at
        text = plain(f"{working.step.capitalize()}: {count_of(working.records, 'record')}")
        if console.is_terminal:
            spinner.update(text)
            spinner.start()
        elif time.monotonic() - said_at >= _PLAIN_PROGRESS_S:
            said_at = time.monotonic()
            console.print(text)

    with contextlib.closing(Target(settings, show)) as target:
        try:
            yield target
        finally:
            spinner.stop()
