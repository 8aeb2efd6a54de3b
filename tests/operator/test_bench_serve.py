"""`kvhal bench serve` against a real server. No test here judges a speed."""

import json

import pytest

from kvhal.cli import main
from tests.connectors.vllm.server import Server, connector
from tests.connectors.vllm_models import models

RECORD_BYTES = 256 * 2 * 2 * 2 * 64 * 2 + 4096
FLAGS = ("--max-model-len", "2048", "--kv-cache-memory-bytes", str(16 << 20), "--skip-tokenizer-init")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its pool holds 768 tokens, and it has no other tier."""
    folder = tmp_path_factory.mktemp("bench")
    models.llama(folder / "model")
    with Server(
        folder / "model", connector(memory_size=f"{3 * RECORD_BYTES}B"), folder / "log", *FLAGS
    ) as running:
        yield running


def bench(server, capsys, *words, status):
    assert main(["bench", "serve", server.url, "--rounds", "2", *words]) == status
    return capsys.readouterr().out


def test_each_length_is_timed_on_real_hits(server, capsys):
    before = server.metric("vllm:kvhal_restored_tokens_total")
    words = ("--reset", "--json", "--tokens", "256", "--tokens", "512")
    report = json.loads(bench(server, capsys, *words, status=0))
    found = [(one["prompt_tokens"], one["restored_tokens"], one["tiers"]) for one in report["results"]]
    assert found == [(264, 256, ["memory"]), (520, 512, ["memory"])]
    assert server.metric("vllm:kvhal_restored_tokens_total") - before == (1 + 2) * (256 + 512)
    for result in report["results"]:
        assert all(0 < result[name]["low"] <= result[name]["high"] for name in ("cold_ms", "hit_ms"))
        # The median of two is their mean.
        above = result["hit_ms"]["median"] - result["own_hit_ms"]["median"]
        assert result["above_own_hit_ms"]["median"] == pytest.approx(above)


def test_a_length_that_cannot_hit_gets_no_figure_and_the_others_do(server, capsys):
    shown = bench(server, capsys, "--reset", "--tokens", "1024", "--tokens", "256", status=1)
    rows = [[cell.strip() for cell in line.split("│")[1:3]] for line in shown.splitlines() if "│" in line]
    assert rows == [
        ["256", name] for name in ("cold", "kvhal, from memory", "vLLM's own hit", "above vLLM's own hit")
    ]
    assert "FAILED: no proven hit for a prompt of 1032 tokens" in shown


def test_vllms_own_hit_is_never_taken_for_kvhals(server, capsys):
    report = json.loads(bench(server, capsys, "--json", "--tokens", "256", status=1))
    assert report["results"] == []
    assert "--reset" in report["failures"][0]
