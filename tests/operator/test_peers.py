"""LMCache's and UCM's files under `vllm serve`, with only the connector's name changed."""

import contextlib

import pytest

from tests.connectors.vllm.server import Server, connector, eventually, stop
from tests.tiny_models import random_prompt, tiny_llama

FLAGS = ("--dtype", "float32", "--max-model-len", "2048", "--kv-cache-memory-bytes", str(24 << 20))
HIT_TOKENS = 1024
LMCACHE = "chunk_size: 256\nlocal_cpu: true\nmax_local_cpu_size: 2\n"
UCM = """\
ucm_connectors:
  - ucm_connector_name: "UcmPipelineStore"
    ucm_connector_config:
      store_pipeline: "Cache|Posix"
      storage_backends: "{folder}"
      io_direct: false
      cache_buffer_capacity_gb: 0.25
enable_event_sync: true
use_layerwise: true
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_llama().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@contextlib.contextmanager
def with_and_without_prefix_caching(model, config, folder, **variables):
    """They start side by side."""
    with contextlib.ExitStack() as stack:
        servers = []
        for flag in ("--enable-prefix-caching", "--no-enable-prefix-caching"):
            flags = (*FLAGS, "--skip-tokenizer-init", flag)
            servers.append(Server(model, config, folder / f"{flag}.log", *flags, **variables))
            stack.callback(stop, servers[-1].process)
        yield [stack.enter_context(server) for server in servers]


def cold(server, prompt):
    assert server.complete(prompt).cached_tokens == 0
    eventually(lambda: server.logged(f"Stored {HIT_TOKENS} out of total"), "the prompt to be stored")


def restored(server, prompt, tier):
    before = server.metric("vllm:kvhal_restored_tokens_total", tier=tier)
    answer = server.complete(prompt)
    assert answer.cached_tokens == HIT_TOKENS
    assert server.metric("vllm:kvhal_restored_tokens_total", tier=tier) == before + HIT_TOKENS
    return answer


def own_hit_then_kvhals(server, prompt):
    cold(server, prompt)
    own_hit = server.complete(prompt)
    assert own_hit.cached_tokens == HIT_TOKENS
    assert not server.logged("Retrieved")
    server.forget_device_cache()
    assert restored(server, prompt, "memory") == own_hit
    return own_hit


def test_lmcaches_file_gives_a_hit(model, tmp_path):
    (file := tmp_path / "lmcache.yaml").write_text(LMCACHE)
    prompt = random_prompt(0, HIT_TOKENS + 4)
    servers = with_and_without_prefix_caching(model, connector(), tmp_path, LMCACHE_CONFIG_FILE=str(file))
    with servers as (caching, plain):
        own_hit = own_hit_then_kvhals(caching, prompt)
        cold(plain, prompt)
        assert restored(plain, prompt, "memory") == own_hit
        assert all(server.logged("Memory tier: 2 GiB") for server in (caching, plain))


def test_ucms_pipeline_file_gives_a_hit_from_each_stage(model, tmp_path):
    (file := tmp_path / "ucm.yaml").write_text(UCM.format(folder=tmp_path / "nfs"))
    prompt, config = random_prompt(1, HIT_TOKENS + 4), connector(UCM_CONFIG_FILE=str(file))
    servers = with_and_without_prefix_caching(model, config, tmp_path, UCM_LOG_PATH=str(tmp_path / "logs"))
    with servers as (caching, plain):
        own_hit = own_hit_then_kvhals(caching, prompt)
        eventually(lambda: len(list(tmp_path.glob("nfs/*/*/*.kv"))) == HIT_TOKENS // 256, "the records")
        assert restored(plain, prompt, "disk") == own_hit
        assert restored(plain, prompt, "memory") == own_hit
        assert all(server.logged("Memory tier: 256 MiB") for server in (caching, plain))
    logs = [log.read_text() for log in tmp_path.glob("logs/kvhal-*.log")]
    assert sum(log.count(f"Retrieved {HIT_TOKENS} out of") for log in logs) == 3
    assert max(log.count(f"from {file}: enable_event_sync, use_layerwise") for log in logs) == 1
