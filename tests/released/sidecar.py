"""What a real `kvhal serve` shows on its port and to `status` and `clear`, and `Cache.stats()` beside it."""

import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import time

import torch
from prometheus_client.parser import text_string_to_metric_families

from kvhal import Cache, Group, Prompt
from kvhal.hal import open_device
from tests.released.processes import variables
from tests.released.shapes import command_facts, json_facts
from tests.stores.servers import HOST, START_S, free_port

TOKENS = list(range(512))


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=START_S)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        assert reply.status == 200, f"{path} gives {reply.status}"
        return reply.headers.get_content_type(), reply.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + START_S
    while True:
        with contextlib.suppress(ConnectionError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def serve(disk):
    with tempfile.TemporaryDirectory() as short:  # A socket's path has at most 107 bytes.
        socket, port = f"{short}/socket", free_port()
        flags = ["--server", socket, "--memory-size", "4MiB", "--disk-path", disk, "--http-port", port]
        command = [sys.executable, "-m", "kvhal", "serve", *map(str, flags)]
        with subprocess.Popen(command, cwd=short, env=variables()) as process:
            try:
                wait_until(lambda: process.poll() is not None or get(port, "/healthz"))
                yield socket, port
            finally:
                process.kill()


def use(cache, salt):
    """Restores the first prompt if the disk has it, and stores a new one."""
    shard = cache.attach(Group([torch.ones(32, 64)], 16), model="a model", name="a name")
    if shard.lookup(first := Prompt(TOKENS, "first")):
        assert shard.restore(first, range(32)).result().tokens_by_tier == {"disk": len(TOKENS)}
    assert shard.store(Prompt(TOKENS, salt), range(32)).result().tokens == len(TOKENS)
    assert cache.flush()


def metric_facts(page):
    for family in text_string_to_metric_families(page):
        yield f"/metrics: {family.name} is a {family.type}"
        for sample in family.samples:
            yield f"/metrics: has {sample.name}{sorted(sample.labels)}"


def facts(folder):
    device = open_device("cpu")
    yield from (f"empty folder, {line}" for line in command_facts("status", "--disk-path", folder))
    for salt in ("first", "second"):
        with Cache(device, memory_size="4MiB", disk_path=folder) as cache:
            use(cache, salt)
            yield from (f"Cache.stats(): has {name}" for name in cache.stats())
    yield from (f"folder, {line}" for line in command_facts("status", "--disk-path", folder, "--check"))
    with serve(folder) as (socket, port), Cache(device, server=socket) as cache:
        use(cache, "third")
        yield from (f"Cache.stats() with a sidecar: has {name}" for name in cache.stats())
        # An engine may report its own figures a little later.
        wait_until(lambda: "kvhal_stored_tokens_total 512" in get(port, "/metrics")[1])
        pages = {path: get(port, path) for path in ("/healthz", "/metrics", "/status")}
        yield from (f"{path}: is {kind}" for path, (kind, _) in pages.items())
        yield f"/healthz: says {pages['/healthz'][1]!r}"
        yield from metric_facts(pages["/metrics"][1])
        yield from json_facts("/status", json.loads(pages["/status"][1]))
        yield from command_facts("status", "--server", socket)
        yield from command_facts("clear", "--server", socket, "--yes")
