"""What `kvhal verify` and `kvhal bench serve` share: their servers' arguments, and the `Verifier`."""

import argparse
import contextlib
import os
from collections.abc import Iterator

from rich.console import Console

from kvhal.admin.verify.client import KEY_VARIABLE, Client
from kvhal.admin.verify.verifier import Verifier
from kvhal.cli.terminal import flag
from kvhal.config import values
from kvhal.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser, first: str, second: str, reset: str) -> None:
    """`first` and `second` say what each server is for, and `reset` is the help of --reset."""
    parser.add_argument("url", metavar="URL", help=f"{first}, such as http://localhost:8000")
    parser.add_argument("second_url", metavar="SECOND_URL", nargs="?", help=second)
    parser.add_argument("--reset", action="store_true", help=reset)
    parser.add_argument("--model", help="the model or adapter to ask (default: the first that is served)")
    parser.add_argument("--api-key", help=f"the servers' key (default: the variable {KEY_VARIABLE})")
    parser.add_argument(
        "--timeout",
        type=flag(values.duration),
        default="5min",
        help="the longest that a server may stay silent (default: %(default)s)",
    )


@contextlib.contextmanager
def open_verifier(
    arguments: argparse.Namespace, tokens: int | None = None, pause_s: float = 0
) -> Iterator[Verifier]:
    """Its progress goes to standard error."""
    key = arguments.api_key or os.environ.get(KEY_VARIABLE)
    urls = [url for url in (arguments.url, arguments.second_url) if url is not None]
    clients = [Client(url, key, arguments.timeout) for url in urls]
    if len({client.url for client in clients}) < len(clients):
        raise SetupError("both URLs are the same; give another server's, or leave the second out")
    for client in clients:
        client.choose_model(arguments.model)
    with Console(stderr=True).status("") as status:
        yield Verifier(clients[0], clients[-1], tokens, arguments.reset, pause_s, status.update)
