"""`kvhal serve` with the flags of `lmcache server`."""

import argparse
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvhal.cli import main, serve
from kvhal.config import Settings
from kvhal.config.peers import lmcache_server, ports
from kvhal.config.remote_url import RemoteUrl
from kvhal.config.settings import resolve
from kvhal.hal import open_device
from tests.config.conftest import no_outside_peers  # noqa: F401
from tests.engine.rig import Rig, eventually, records_in, tokens_of

SERVE = """
import pathlib, sys
from kvhal.cli import main
from kvhal.config.peers import ports
ports.ROOT = pathlib.Path(sys.argv[1])
sys.exit(main(["serve", *sys.argv[2:]]))
"""


def translated(*flags, **own):
    serve.add_arguments(parser := argparse.ArgumentParser())
    return resolve(own, "the flags", peer_flags=lmcache_server.given_flags(parser.parse_args(flags)))


def adapter(kind, **keys):
    return "--l2-adapter", json.dumps({"type": kind, **keys})


def test_the_usual_command_needs_no_port_and_notes_what_has_no_effect():
    flags = "--l1-size-gb 0.5 --eviction-policy LRU --chunk-size 256 --host localhost"
    sources = {"memory_size": "--l1-size-gb in the flags", "server": "--port in the defaults"}
    assert translated(*flags.split()) == (Settings(1 << 29, server=ports.socket_of(5555)), sources, [])
    idle = "--eviction-policy ARC --chunk-size 16 --host 0.0.0.0 --max-workers 4"
    idle += " --l1-use-lazy --eviction-ratio 1"
    notes = "\n".join(translated(*idle.split()).notes)
    assert [notes.count(flag) for flag in re.findall(r"--\S+", idle)] == [1] * 6


def test_kvhals_own_flags_win():
    flags = ("--l1-size-gb", "1", "--port", "1", "--host", "cache.invalid", *adapter("s3"))
    settings = translated(*flags, memory_size="2GiB", server="/s", remote_url="redis://h").settings
    assert settings == Settings(2 << 30, server=Path("/s"), remote_url=RemoteUrl("redis://h"))


@pytest.mark.parametrize(
    ("flags", "url"),
    [
        (adapter("resp", host="h", port=1, username="u", password="p@", num_workers=8), "redis://u:p%40@h:1"),
        (
            adapter("valkey", startup_nodes="a:1,b:2", cluster_mode=True, tls_enable=True),
            "valkeys+cluster://a:1,b:2",
        ),
        (
            adapter("valkey", startup_nodes="a:1", password="p", username="", database_id=2),
            "valkey://:p@a:1/2",
        ),
        (
            adapter("mooncake_store", master_server_addr="m:1", rdma_devices="a"),
            "mooncake://m:1?device_name=a",
        ),
    ],
)
def test_adapters_become_tiers(flags, url):
    folder = adapter("fs_native", base_path="/a", use_odirect=True, max_capacity_gb=2)
    expected = Settings(None, (Path("/a"),), 2 << 30, True, RemoteUrl(url), ports.socket_of(5555))
    assert translated(*folder, *flags).settings == expected


def test_the_pages_command_and_its_engine_name_one_socket():
    page = (Path(__file__).parents[2] / "docs/switching.md").read_text().replace("\\\n", "")
    settings = translated(*shlex.split(re.search(r"^kvhal serve (.*)", page, re.MULTILINE)[1])).settings
    engine = resolve(json.loads(re.search(r'{"lmcache\.mp.*?}', page)[0]), "").settings
    assert settings == Settings(20 << 30, (Path("/var/cache/kv"),), server=engine.server)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "give --server"),
        (("--host", "192.0.2.1"), "--host in the flags .* only its own host"),
        (("--port", "http"), "--port in the flags is 'http'"),
        (("--port", "1", "--group", "0"), "--group cannot share"),
        (("--l1-size-gb", "lots"), "a number of GiB"),
        (("--coordinator-url", "http://c.invalid"), "--coordinator-url in the flags is refused"),
        (("--engine-type", "blend"), "only whole prefixes"),
        (("--l2-adapter", '{"password": "hunter2"'), "--l2-adapter: .*write JSON"),
        (("--l2-adapter", "{}"), "has no type"),
        (adapter("s3", password="hunter2"), "no s3 store; use Valkey"),
        (adapter("fs"), "no base_path"),
        (adapter("valkey", password="hunter2"), "no startup_nodes"),
        (adapter("resp", password="hunter2"), "names no host"),
        (adapter("fs", base_path="/a") + adapter("fs", base_path="/b"), "a second folder"),
    ],
)
def test_what_cannot_work_is_refused_before_the_start(capsys, flags, message):
    assert main(["serve", *flags]) == 2
    assert re.fullmatch(f"kvhal serve: .*{message}.*\n", err := capsys.readouterr().err)
    assert "hunter2" not in err


def test_an_engine_finds_the_sidecar_by_its_port_and_hits(tmp_path):
    flags = ["--l1-size-gb", "0.01", "--eviction-policy", "LRU", "--port", "6555"]
    flags += adapter("fs", base_path=str(tmp_path / "tier"))
    with open(log := tmp_path / "log", "w") as output:
        sidecar = subprocess.Popen([sys.executable, "-c", SERVE, ports.ROOT, *flags], stderr=output)
    try:
        eventually(
            lambda: 'Engines need "lmcache.mp.port": 6555' in log.read_text() or sidecar.poll() is not None
        )
        assert sidecar.poll() is None, log.read_text()
        device, prompt = open_device("cpu"), tokens_of(1, 2)
        keys = {"lmcache.mp.host": "tcp://localhost", "lmcache.mp.port": 6555}
        with Rig(device, **keys) as first:
            assert first.store(prompt).tokens == len(prompt)
        with Rig(device, **keys) as second:
            assert second.restore(prompt).tokens_by_tier == {"memory": len(prompt)}
        eventually(lambda: len(records_in(tmp_path / "tier")) == 2)
    finally:
        sidecar.kill()
        sidecar.wait()
