"""Each adapter against plain attention over the chosen tokens, and what is refused. No engine is started."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention.chunked_local_attention import (
    create_chunked_local_attention_backend,
)
from vllm.v1.attention.backends import cpu_attn, fa_utils, registry

from kvhal.config import load_settings
from kvhal.connectors.vllm import sparse_hook, versions
from kvhal.connectors.vllm.identity import model_identity
from kvhal.connectors.vllm.index import Index
from kvhal.connectors.vllm.messages import Hello, RankReport
from kvhal.connectors.vllm.sparse import Batch, SparseAttention
from kvhal.connectors.vllm.sparse_cpu import SparseCpu, SparseCpuBackend
from kvhal.connectors.vllm.sparse_flash import SparseFlashBackend, SparseFlashImpl
from kvhal.connectors.vllm.sparse_hook import check_connector
from kvhal.connectors.vllm.sparse_mla import SparseMlaImpl
from kvhal.errors import SetupError
from kvhal.hal import device_of
from kvhal.sparse.policy import Policy, Shape
from kvhal.sparse.selection import Step
from kvhal.stats import Stats
from tests.connectors.vllm.server import connector
from tests.connectors.vllm_models import planning
from tests.connectors.vllm_models.engine import engine_config

BLOCKS, SCALE = 24, 0.1


def check(impl, cache, keys, values):
    """`keys` and `values` are [blocks, KV heads, tokens, size]."""
    _, heads, tokens, size = keys.shape
    impl.head_size, impl.scale = size, SCALE
    assert torch.equal(impl.read_keys(cache, torch.tensor([5, 2])), keys[[5, 2]])
    policy = Policy.of(Shape(2, heads, size, tokens, 4 * size), 4 * tokens)
    step = Step(policy, torch.randperm(BLOCKS).int().view(2, -1), torch.tensor([12 * tokens, 8 * tokens + 5]))
    chosen = step.choose(torch.randn(2, heads, 1, 11))
    queries = torch.randn(2, 2 * heads, size).to(keys.dtype)
    output = impl.attend(queries, cache, chosen, Batch(step, None, None))
    for request, length in enumerate([4 * tokens, 3 * tokens + 5]):
        for head in range(2 * heads):
            blocks = chosen[request, head // 2].long()
            k, v = (part[blocks, head // 2].flatten(0, 1)[:length].float() for part in (keys, values))
            expected = (k @ queries[request, head].float() * SCALE).softmax(0) @ v
            torch.testing.assert_close(output[request, head].float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 64), (torch.float32, 128), (torch.float16, 80)])
def test_the_cpu_kernel_reads_other_blocks_for_each_head(dtype, size):
    torch.manual_seed(0)
    keys, values = torch.randn(2, BLOCKS, 3, 32, size).to(dtype)
    cache = torch.zeros(BLOCKS, 3, 32, 2 * size, dtype=dtype)
    cpu_attn.ops.cpu_attn_reshape_and_cache(
        *(part.transpose(1, 2).flatten(0, 1) for part in (keys, values)),
        *cache.view(BLOCKS, 3, 64, size).chunk(2, 2),
        torch.arange(BLOCKS * 32),
        cpu_attn._get_attn_isa(dtype, 32, size),
    )
    check(SparseCpu(), cache, keys, values)


def test_the_mla_kernel():
    torch.manual_seed(0)
    latent, impl = torch.randn(BLOCKS, 1, 16, 576).bfloat16(), object.__new__(SparseMlaImpl)
    impl.kv_lora_rank = 512
    check(impl, latent[:, 0], latent, latent[..., :512])


def flash_in_torch(
    *, q, k, v, out, cu_seqlens_q, seqused_k, max_seqlen_k, softmax_scale, block_table, **rest
):
    source = ast.parse((Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py").read_text())
    (real,) = (node for node in source.body if getattr(node, "name", "") == "flash_attn_varlen_func")
    names = [argument.arg for argument in real.args.args]
    given = {*rest, *flash_in_torch.__code__.co_varnames[: flash_in_torch.__code__.co_kwonlyargcount]}
    assert set(names[: -len(real.args.defaults)]) <= given <= set(names)
    assert {block_table.dtype, seqused_k.dtype, cu_seqlens_q.dtype} == {torch.int32}
    assert (cu_seqlens_q.tolist(), k.shape[2], k.stride(-1)) == (list(range(len(q) + 1)), 1, 1)
    for row, length in enumerate(seqused_k):
        assert length <= max_seqlen_k
        keys, values = (part[block_table[row].long(), :, 0].flatten(0, 1)[:length] for part in (k, v))
        out[row] = (q[row] @ keys.T * softmax_scale).softmax(-1) @ values


@pytest.mark.parametrize("order", ["LBHN", "LBNH", "BLHN", "LHBN"])
def test_flash_attention_is_called_as_its_source_declares_in_every_layout(monkeypatch, order):
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_in_torch, raising=False)
    torch.manual_seed(0)
    sizes = {"L": 2, "B": BLOCKS, "H": 3, "N": 16}
    cache = torch.randn(*map(sizes.get, order), 128).permute(*map(order.index, "LBHN"), 4)[1]
    impl = object.__new__(SparseFlashImpl)
    impl.logits_soft_cap, impl.vllm_flash_attn_version = 0, 2
    check(impl, cache, *cache.split(64, -1))


@pytest.fixture
def config(llama):
    return engine_config(llama, connector(sparse=True), **planning.SMALL)


def test_the_registry_gives_vllms_own_class_unless_the_engine_asks(config, monkeypatch):
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {registry.AttentionBackendEnum.CPU_MLA: "other.Plugin"})
    sparse_hook.register_backends()
    backends = registry.AttentionBackendEnum
    assert backends.CPU_MLA.get_path() == "other.Plugin"
    assert backends.CPU_ATTN.get_class() is cpu_attn.CPUAttentionBackend
    with set_current_vllm_config(config):
        assert backends.FLASH_ATTN.get_class() is SparseFlashBackend
        assert SparseFlashBackend.get_builder_cls().get_cudagraph_support(config, None).name == "NEVER"
        config.kv_transfer_config.kv_connector_extra_config["sparse"] = None
        assert backends.FLASH_ATTN.get_class() is SparseFlashBackend.__base__


def test_each_budget_has_keys_of_its_own(config):
    groups = versions.cached_groups(config, planning.plan(config, [planning.full()] * 2))
    given = (load_settings({"sparse": one}) for one in (None, True, {"budget_tokens": 512}))
    assert len({model_identity(config, groups, device_of(torch.zeros(1)), one, ["w"]) for one in given}) == 3


@pytest.mark.parametrize("budgets", [(256, 256), (None, None), (256, None), (None, 256), (256, 512)], ids=str)
def test_ranks_that_disagree_on_it_leave_the_cache_unused(budgets, caplog):
    """Variables and files may differ between hosts."""
    given = [load_settings({"sparse": budget and {"budget_tokens": budget}}) for budget in budgets]
    index, agree = Index(given[0], 2, Stats()), budgets[0] == budgets[1]
    for rank in (0, 1, 0, 1):
        index.update(RankReport(rank, Hello("host", {}, False, given[rank].sparse)))
    assert index.complete == agree
    assert caplog.text.count("in rank 1") == (not agree)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("device_config", "device_type", "npu", "vLLM-Ascend .* no hook"),
        ("device_config", "device_type", "xpu", "xpu platform"),
        (None, "speculative_config", object(), "speculative decoding"),
        ("parallel_config", "decode_context_parallel_size", 2, "decode context parallelism"),
        ("model_config", "enable_sleep_mode", True, "sleep mode"),
        ("cache_config", "cache_dtype", "fp8", "quantised KV cache"),
    ],
)
def test_an_engine_is_refused_by_name(config, part, name, value, message):
    full = [SimpleNamespace(window_tokens=None)]
    check_connector(config, full, False)
    setattr(getattr(config, part) if part else config, name, value)
    with pytest.raises(SetupError, match=f"sparse is set, but .*{message}.* set sparse to null"):
        check_connector(config, full, False)


def layer(impl, backend=SparseCpuBackend):
    return SimpleNamespace(impl=impl, get_attn_backend=lambda: backend)


def test_a_model_is_refused_by_name(config):
    with pytest.raises(SetupError, match="sliding-window or recurrent"):
        check_connector(config, [SimpleNamespace(window_tokens=64)], False)
    with_sinks = SparseCpu()
    with_sinks.sinks = torch.zeros(4)
    chunked = create_chunked_local_attention_backend(SparseCpuBackend, 64)
    for given, message in (
        (layer(object()), "runs object, not kvhal's form of CPU_ATTN"),
        (layer(with_sinks), "uses attention sinks"),
        (layer(SparseCpu(), chunked), "uses ChunkedLocalAttention_64"),
    ):
        config.compilation_config.static_forward_context["layers.0"] = given
        with pytest.raises(SetupError, match=f"layer layers.0 {message}"):
            SparseAttention(config, 1, {"layers.0": torch.zeros(1, 1, 32, 128)}, 256)


def test_a_kernel_that_has_changed_stops_the_start(config, monkeypatch):
    monkeypatch.delattr(cpu_attn.ops, "cpu_attention_with_kv_cache")
    impl = SparseCpu()
    impl.num_heads, impl.head_size, impl.scale = 2, 64, SCALE
    config.compilation_config.static_forward_context["layers.1"] = layer(impl)
    with pytest.raises(SetupError, match=r"a trial step failed .*cpu_attention_with_kv_cache"):
        SparseAttention(config, 1, {"layers.1": torch.zeros(1, 1, 32, 128)}, 256)
