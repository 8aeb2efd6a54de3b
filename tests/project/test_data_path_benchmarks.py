"""The data path's and the trace's benchmarks in small: what they accept as proof, and their instruments."""

import importlib
import json
import lzma
import socket
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest

from kvhal import Result, Shard
from kvhal.bench.timing import Spread
from kvhal.bench.workload import Layout
from kvhal.hal import open_device

CI = Path(__file__).parents[2] / "ci"
POOL = {"memory_size": "4MiB"}


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(CI)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def engine(part):
    module = part("data_path_engine")
    with module.Engine(module.Size(8, 32 << 10), "test", POOL) as engine:
        engine.store()
        yield engine


def restore_nothing(monkeypatch):
    """From now on a restore reports a whole hit from memory, and copies no byte."""

    def restore(_shard, prompt, _blocks):
        tokens, future = len(getattr(prompt, "tokens", prompt)), Future()
        future.set_result(Result(tokens, None, None, {"memory": tokens}, 0, 0.0, None))
        return future

    monkeypatch.setattr(Shard, "restore", restore)


def test_every_named_subpart_exists(part):
    assert tuple(part("data_path").PARTS) == part("options").SUBPARTS["data-path"]


def test_a_restore_counts_only_if_whole_from_its_tier_and_exact(part, engine, monkeypatch):
    unproven = part("row").UnprovenError
    assert engine.proven_restore("memory") > 0
    with pytest.raises(unproven, match="from disk was served by"):
        engine.proven_restore("disk")
    with monkeypatch.context() as patch:
        restore_nothing(patch)
        with pytest.raises(unproven, match="other bytes"):
            engine.proven_restore("memory")
    engine.change_prompt()
    with pytest.raises(unproven, match="missing"):
        engine.proven_restore("memory")


def test_a_store_counts_only_if_its_prompt_is_new(part, engine):
    with pytest.raises(part("row").UnprovenError, match="new tokens"):
        engine.store()


def test_the_device_s_rows_need_the_stored_bytes(part, monkeypatch):
    restores = part("device_restores")
    monkeypatch.setattr(restores, "LAYOUTS", [Layout("small", "small", ((2, 64),) * 2)])
    long, short = restores.rows(open_device("cpu"), 512)
    assert (list(long.figures), list(short.figures)) == (["kvhal", "memcpy"], ["kvhal"])
    restore_nothing(monkeypatch)
    with pytest.raises(part("row").UnprovenError, match="other bytes"):
        restores.rows(open_device("cpu"), 512)


@pytest.mark.parametrize(
    ("peers", "met"), [({"a": 20, "b": 11}, True), ({"a": 20, "b": 9}, False), ({}, None)]
)
def test_a_long_hit_is_held_against_the_fastest_peer_and_names_those_that_did_not_run(part, peers, met):
    serving = part("device_serving")
    times = {name: serving.Times([ms], [1]) for name, ms in {"kvhal": 10, **peers}.items()}
    row = serving.summary({"measure": "", "target": ""}, times, {"c": "not installed"})
    assert (row.met, row.figures["kvhal"]) == (met, Spread.of([10]))
    assert "c: not installed" in row.result


def test_the_proxy_delays_each_reply_and_lets_them_overlap(part, tmp_path):
    delay_s, requests, reply_bytes = 0.5, 8, 1 << 20

    def answer(listener):
        """Each byte with a long run of it. The first connection only finds the proxy."""
        for _ in range(2):
            threading.Thread(target=repeat, args=listener.accept()[:1], daemon=True).start()

    def repeat(connection):
        with connection:
            while byte := connection.recv(1):
                connection.sendall(byte * reply_bytes)

    with socket.create_server(("127.0.0.1", 0)) as listener, part("servers").Rig(tmp_path, tmp_path) as rig:
        threading.Thread(target=answer, args=(listener,), daemon=True).start()
        port = rig.delaying_proxy(listener.getsockname()[1], delay_s)
        with socket.create_connection(("127.0.0.1", port), 30) as client, client.makefile("rb") as replies:
            sent = []
            for number in range(requests):
                sent.append(time.monotonic())
                client.sendall(bytes([number]))
                time.sleep(0.02)
            for number in range(requests):
                assert replies.read(reply_bytes) == bytes([number]) * reply_bytes
                assert time.monotonic() - sent[number] >= delay_s
            assert time.monotonic() - sent[-1] < delay_s * requests / 2


def test_the_trace_is_read_plain_or_packed_and_refused_if_short_or_another_file(part, tmp_path):
    trace = part("trace_file")
    line = (
        json.dumps({"timestamp": 7, "input_length": 1100, "output_length": 1, "hash_ids": [1, 2, 3]}) + "\n"
    )
    (plain := tmp_path / "trace.jsonl").write_text(line * (trace.REQUESTS + 1))
    (packed := tmp_path / "trace.jsonl.xz").write_bytes(lzma.compress(plain.read_bytes()))
    assert trace.read(plain) == trace.read(packed) == [(7, 1100, [1, 2, 3])] * trace.REQUESTS
    assert trace.read(plain)[0].whole_blocks == [1, 2]
    for text, message in ((line, "has 1 requests"), ("{}", "KeyError"), ("a,b", "cannot read")):
        plain.write_text(text)
        with pytest.raises(ValueError, match=message):
            trace.read(plain)


def test_without_the_trace_its_rows_are_not_measured(part):
    rows = part("trace_replay").rows(None, None, None) + part("trace_serving").rows(None, None)
    assert {(row.met, "--trace" in row.result) for row in rows} == {(None, True)}


def test_the_ideal_cache_evicts_the_oldest_prompt_from_its_end(part):
    hits = part("trace_file").ideal_lru_hits
    assert [hits([[1, 2, 3], [4, 5], [1, 2, 3]], capacity) for capacity in (2, 3, 4, 5)] == [0, 1, 2, 3]


def test_scaled_prompts_share_what_the_trace_s_do(part):
    request, scaled = part("trace_file").Request, part("trace_serving").scaled
    first, second = scaled(request(0, 1100, [1, 2, 3])), scaled(request(0, 1024, [1, 4]))
    assert (len(first), len(second)) == (69, 64)
    assert first[:32] == second[:32]
    assert first[32:64] != second[32:]


def test_a_server_s_death_is_put_down_to_its_first_exception_and_not_to_a_warning(part, tmp_path):
    lines = [
        "WARNING [utils.py:1] This can cause errors like `OSError: too many files`",
        "(Core pid=1) ERROR [core.py:2] Traceback (most recent call last):",
        "(Core pid=1) ERROR [core.py:2]     raise Exception(",
        "(Core pid=1) ERROR [core.py:2] Exception: not on this device",
        "(Server pid=2) RuntimeError: the core did not start",
    ]
    with part("servers").Rig(tmp_path, tmp_path) as rig:
        rig._start("server", ["printf", "%s\\n", *lines], {})
        rig._processes["server"].wait()
        assert rig.cause_of_death() == "Exception: not on this device"
