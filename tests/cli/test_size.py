"""`kvhal size` with no vLLM. tests/operator/test_size.py compares it with what vLLM allocates."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kvhal.admin.size.architectures import MODEL_TYPES
from kvhal.cli import main

PAGE = Path(__file__).parents[2] / "docs/sizing.md"
QWEN3_8B = {"model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "head_dim": 128}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_attention_heads": 128}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.fixture
def model(tmp_path):
    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return write


@pytest.fixture
def size(model, capsys):
    def run(config, flags=""):
        assert main(["size", model(config), *flags.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_heads_are_divided_between_ranks(size):
    report = size(QWEN3_8B, "--tp 4 --kv-dtype FP8 --tokens 1000 --memory-size 1GiB --disk-size 1GB")
    token = 36 * 2 * 8 * 128
    assert report["token_bytes"] == {"per_rank": token // 4, "all_ranks": token, "one_copy": token}
    assert report["cached_tokens"] == 768
    assert report["stored_bytes"]["all_ranks"] == 768 * token + 3 * 4 * 4096
    assert {name: tier["prompts"] for name, tier in report["tiers"].items()} == {"memory": 18, "disk": 17}


def test_a_latent_is_kept_and_fetched_once_for_all_ranks(size):
    flags = "--tp 8 --tokens 1k --memory-size 8GiB --remote-size 8GiB --link-speed 1GB/s"
    report, prompt = size(DEEPSEEK, flags), 4 * (256 * 61 * 576 * 2 + 4096)
    assert report["stored_bytes"] == {"per_rank": prompt, "all_ranks": 8 * prompt, "one_copy": prompt}
    assert [tier["prompts"] for tier in report["tiers"].values()] == [119, 119]
    assert report["restore_seconds"] == prompt / 1e9


def test_an_indexer_makes_fp8_the_packed_kind(size):
    report = size(DEEPSEEK | {"index_topk": 2048, "index_head_dim": 128}, "--kv-dtype fp8")
    assert (report["kv_dtype"], report["token_bytes"]["per_rank"]) == ("fp8_ds_mla", 61 * (656 + 132))


def test_a_multimodal_model_is_its_text_model_with_the_defaults_filled_in(size):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024}
    report = size({"model_type": "gemma3", "text_config": text})
    assert report["layers"] == {"full attention": 5, "sliding window": 29}
    assert report["token_bytes"]["per_rank"] == 34 * 2 * 4 * 256 * 2
    assert report["restored_bytes"]["per_rank"] < report["stored_bytes"]["per_rank"] / 5


def test_tiers_come_from_the_settings_and_flags_win(size, monkeypatch, tmp_path):
    assert list(size(QWEN3_8B)["tiers"]) == ["memory"]
    settings = {"MEMORY_SIZE": "9GiB", "DISK_PATH": str(tmp_path), "CHUNK_TOKENS": "100"}
    for key, value in (settings | {"REMOTE_URL": "valkey://127.0.0.1:1"}).items():
        monkeypatch.setenv(f"KVHAL_{key}", value)
    report = size(QWEN3_8B)
    memory, disk, remote = report["tiers"].values()
    assert memory == {"size_bytes": 9 << 30, "source": "the variable KVHAL_MEMORY_SIZE", "prompts": 2}
    assert (disk["size_bytes"] > 0, remote["prompts"], report["chunk_tokens"]) == (True, None, 112)
    monkeypatch.setenv("KVHAL_DISK_PATH", str(tmp_path / "absent"))
    report = size(QWEN3_8B, "--memory-size 1GiB --chunk-tokens 512")
    assert [tier["prompts"] for tier in report["tiers"].values()] == [0, None, None]
    assert report["chunk_tokens"] == 512


@pytest.mark.parametrize("speed", ["25Gbit/s", "25Gb/s", "25Gbps", "3.125GB/s", "3125MBps", "25000mbit/s"])
def test_bits_and_bytes_a_second(size, speed):
    assert size(QWEN3_8B, f"--link-speed {speed}")["link_bytes_per_s"] == 3.125e9


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--link-speed {speed}" for speed in ("25", "25GB", "3gb/s", "25G/s", "0GB/s", "fastbit/s")),
        *("--tp 0", "--tokens 0", "--tokens 1e9", "--memory-size 8", "--kv-dtype int3"),
    ],
)
def test_bad_flags(model, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        main(["size", model(QWEN3_8B), *flags.split()])
    assert f"argument {flags.split()[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({"model_type": "brand_new\x1b"}, "", "'brand_new\\x1b' is not known"),
        ({"layer_types": ["chunked_attention"] * 36}, "", "'chunked_attention' layers"),
        ({"layer_types": ["full_attention"]}, "", "lists 1 layers"),
        ({"layer_types": ["mamba"] * 36}, "", "no attention layer"),
        ({"num_kv_shared_layers": 4}, "", "sets num_kv_shared_layers"),
        ({"use_sliding_window": True}, "", "sets use_sliding_window"),
        ({"kv_lora_rank": 512}, "", "belong to MLA"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "", "--kv-dtype"),
        ({"model_type": "qwen3_next"}, "", "has no full_attention_interval"),
        ({"num_key_value_heads": [8, 4]}, "", "is [8, 4], not a count"),
        ({"head_dim": None}, "", "is None, not a count"),
        ({"num_hidden_layers": 10**9}, "", "the limit is 4096"),
        ({}, "--tp 3", "does not divide"),
        ({"num_attention_heads": 48}, "--tp 12", "cannot be spread"),
        ({}, "--tokens 255", "under one chunk of 256"),
    ],
)
def test_it_refuses_rather_than_guesses(model, capsys, changes, flags, words):
    assert main(["size", model(QWEN3_8B | changes), *flags.split()]) == 2
    assert words in capsys.readouterr().err


def test_the_user_may_vouch_for_an_unknown_type(size):
    report = size(QWEN3_8B | {"model_type": "brand_new"}, "--model-type llama")
    assert report["token_bytes"] == size(QWEN3_8B)["token_bytes"]


@pytest.mark.parametrize(
    "data", [None, b"", b"[1]", b"\xff\xfe\0", b"[" * 100_000, b" " * (17 << 20) + b"{}"], ids=range(6)
)
def test_files_that_are_no_configuration(tmp_path, capsys, data):
    if data is not None:
        (tmp_path / "config.json").write_bytes(data)
    for given in (tmp_path, tmp_path / "config.json"):
        assert main(["size", str(given)]) == 2
        assert str(tmp_path / "config.json") in capsys.readouterr().err


def test_the_pages_example_by_hub_name_with_no_torch(tmp_path):
    command, shown = re.findall(r"```(?:sh|text)\n(.*?)```", PAGE.read_text(), re.DOTALL)[:2]
    repository, commit = tmp_path / "models--Qwen--Qwen3-8B", "0" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": json.dumps(QWEN3_8B)}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    script = (
        "import sys, kvhal.cli; assert kvhal.cli.main(sys.argv[1:]) == 0; "
        "assert kvhal.cli.main(['size', 'no/such']) == 2; assert not {'torch', 'vllm'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, *shlex.split(command)[1:]],
        env=os.environ
        | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1", "COLUMNS": "100", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert (result.returncode, result.stdout) == (0, shown), result.stderr
    assert "no/such is not a path, and the hub did not give" in result.stderr


def test_the_page_lists_every_model_type():
    assert [name for name in MODEL_TYPES if f"`{name}`" not in PAGE.read_text()] == []
