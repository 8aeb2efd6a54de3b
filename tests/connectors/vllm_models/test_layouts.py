"""Every layout that the installed vLLM allocates is copied byte for byte, and others are refused by name."""

from pkgutil import resolve_name

import pytest
import torch

from kvhal.connectors.vllm import KVHalConnector, versions
from kvhal.errors import SetupError
from tests.connectors.vllm_models import planning
from tests.connectors.vllm_models.engine import engine_config
from tests.connectors.vllm_models.planning import BLOCKS, RELEASE, allocate, build, full, interface, mla, plan

pytestmark = pytest.mark.main

BYTES = {"dtype": torch.uint8}
FP8 = BYTES | {"kv_quant_mode": interface.KVQuantMode.FP8_PER_TENSOR}
DS_MLA = BYTES | {"cache_dtype_str": "fp8_ds_mla", "state_content_bytes": 656}
DS_V4 = DS_MLA | {
    "model_version": "deepseek_v4",
    "state_content_bytes": 584,
    "alignment": 576,
    "head_size": 512,
}
INDEXER = BYTES | {"head_size": 132}
TRITON, SPARSE = "triton_attn:TritonAttentionBackend", "mla.flashmla_sparse:FlashMLASparseBackend"


@pytest.fixture
def config(llama):
    return engine_config(llama, **planning.SMALL)


def cases(**named):
    return [pytest.param(*values, id=name) for name, values in named.items()]


if RELEASE >= (0, 32):
    LAYOUTS = ["LBNHC", "LBHNC", "BLNHC", "BLHNC", "LHBNC", "BHLNC"]

    @pytest.mark.parametrize("layout", LAYOUTS)
    @pytest.mark.parametrize(
        "layer",
        cases(
            gqa=[full()],
            mha=[full(num_kv_heads=8)],
            mla_disabled=[full(num_kv_heads=4, head_size=192, head_size_v=128)],
            fp8=[full(**FP8)],
            fp8_with_scales=[full(**BYTES, state_content_bytes=136)],
            mla=[mla()],
            fp8_ds_mla=[mla(**DS_MLA)],
            nvfp4_ds_mla=[mla(**BYTES, cache_dtype_str="nvfp4_ds_mla", state_content_bytes=352)],
        ),
    )
    def test_layers_of_one_kind(config, layer, layout):
        planned = plan(config, [layer] * 3, layout)
        planning.require_round_trip(config, planned, allocate(config, planned))

    @pytest.mark.parametrize("layout", LAYOUTS[:4])
    @pytest.mark.parametrize(
        ("layers", "groups"),
        cases(
            padded=[[full(page_size_padded=20480)] * 2, 1],
            deepseek_v4_page=[[mla(**DS_V4)] * 2, 1],
            indexer=[[mla(**DS_MLA), mla(**INDEXER)] * 2, 1],
            overlaid_window=[[full(), planning.window(48)] * 2, 2],
            overlaid_state=[[full(), planning.recurrent()] * 2, 2],
        ),
    )
    def test_padded_and_mixed_pages(config, layers, groups, layout):
        planned = plan(config, layers, layout)
        assert len(planned.kv_cache_groups) == groups
        planning.require_round_trip(config, planned, allocate(config, planned))

    @pytest.mark.parametrize("layout", LAYOUTS[:2])
    @pytest.mark.parametrize(
        "layer",
        [full(block_size=64), mla(), *[full(block_size=64, page_size_padded=40960)] * (RELEASE >= (0, 35))],
    )
    def test_kernel_blocks_smaller_than_manager_blocks(config, layer, layout):
        planned = plan(config, [layer] * 2, layout)
        kv_caches = allocate(config, planned, kernel_tokens=16)
        assert {len(tensor) for tensor in kv_caches.values()} == {4 * BLOCKS}
        planning.require_round_trip(config, planned, kv_caches)

    def test_a_cross_layer_block_is_one_run(config):
        planned = plan(config, [full()] * 3, "BLNHC")
        (group,) = build(config, planned, allocate(config, planned))
        assert [pages.run_bytes for pages in group.table.pages] == [3 * 16384]

    def test_each_byte_order_has_keys_of_its_own(config):
        described = []
        for layout in ("LBNHC", "LBHNC", "BLNHC", "BLHNC"):
            planned = plan(config, [full()] * 3, layout)
            described.append(str(build(config, planned, allocate(config, planned))[0].layout))
        assert len(set(described)) == 4

    def test_chunked_local_attention_is_a_window_that_does_not_slide(config):
        (group,) = versions.cached_groups(config, plan(config, [planning.chunked()]))
        assert (group.window_tokens, group.window_aligned) == (32, True)

    def test_a_state_that_is_not_kept_at_boundaries_is_refused(config):
        planned = plan(config, [full(), planning.recurrent()])
        config.cache_config.enable_prefix_caching = False
        with pytest.raises(SetupError, match="--enable-prefix-caching"):
            versions.cached_groups(config, planned)

else:

    @pytest.mark.parametrize("order", ["NHD", "HND"])
    @pytest.mark.parametrize(
        ("layers", "backends", "cache_dtype", "kernel_tokens"),
        cases(
            flash_attention=[[full()] * 2, ["flash_attn:FlashAttentionBackend"] * 2, "auto", None],
            triton=[[full()] * 2, [TRITON] * 2, "auto", None],
            cpu=[[full()] * 2, ["cpu_attn:CPUAttentionBackend"] * 2, "auto", None],
            keys_then_values=[[full()] * 2, ["rocm_attn:RocmAttentionBackend"] * 2, "auto", 16],
            kernel_blocks=[[full(block_size=64)] * 2, [TRITON] * 2, "auto", 16],
            mla_disabled=[[full(num_kv_heads=4, head_size=192)], [TRITON], "auto", None],
            padded=[[full(page_size_padded=20480)] * 2, [TRITON] * 2, "auto", None],
            fp8=[[full(**FP8)], [TRITON], "fp8", None],
            fp8_with_scales=[
                [full(**BYTES, kv_quant_mode=interface.KVQuantMode.FP8_PER_TOKEN_HEAD)],
                *([TRITON], "fp8_per_token_head", None),
            ],
            mla=[[mla()] * 2, ["mla.triton_mla:TritonMLABackend"] * 2, "auto", None],
            indexer=[
                [mla(**DS_MLA), mla(**INDEXER)],
                *([SPARSE, "mla.indexer:DeepseekV32IndexerBackend"], "fp8_ds_mla", None),
            ],
        ),
    )
    def test_each_backend(config, layers, backends, cache_dtype, kernel_tokens, order):
        from vllm.v1.attention.backends.utils import set_kv_cache_layout

        set_kv_cache_layout(order)
        config.cache_config.cache_dtype = cache_dtype
        planned = plan(config, layers)
        classes = [resolve_name(f"vllm.v1.attention.backends.{name}") for name in backends]
        kv_caches = allocate(config, planned, kernel_tokens, classes)
        planning.require_round_trip(config, planned, kv_caches, block_axis=int("rocm" in backends[0]))

    def test_the_cross_layer_form_is_not_asked_for(config):
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

        assert not KVHalConnector(
            config, KVConnectorRole.WORKER, plan(config, [full()])
        ).prefer_cross_layer_blocks


def page():
    return torch.zeros(BLOCKS, 32, 2, 128, dtype=torch.bfloat16)


def test_no_layout_is_preferred(config):
    assert KVHalConnector.get_required_kvcache_layout(config) is None


@pytest.mark.parametrize("listed", [1, 2], ids=["outside the group", "in the group"])
def test_a_layer_that_shares_kv_adds_no_bytes(config, listed):
    planned = plan(config, [full()] * listed)
    kv_caches = dict.fromkeys(["model.layers.0.attn", "model.layers.1.attn"], page())
    assert build(config, planned, kv_caches)[0].table.block_bytes == 16384
    planning.require_round_trip(config, planned, kv_caches)


@pytest.mark.parametrize(
    ("cache", "cause"),
    cases(
        missing=[..., "registered no KV cache"],
        not_tensors=[{"key": page()}, "a dict, not tensors"],
        raw_buffer=[page().flatten(), "no axis for 12 blocks"],
        too_few_blocks=[page()[:5], "no axis for 12 blocks"],
        blocks_inside=[page().movedim(0, 2), "bytes a block"],
        values_missing=[page()[..., :64], "hold 8192 bytes a block, but vLLM counts 16384"],
        an_extra_plane=[(page(), page()), "hold 32768 bytes a block"],
        overlapping=[(whole := page(), whole[..., :64]), "overlapping views"],
        broadcast=[page()[:1].expand(BLOCKS, -1, -1, -1), "holds some bytes twice"],
    ),
)
def test_an_unknown_layout_is_refused_by_name(config, cache, cause):
    kv_caches = {} if cache is ... else {"model.layers.0.attn": cache}
    with pytest.raises(SetupError, match=rf"layer model\.layers\.0\.attn: .*{cause}"):
        build(config, plan(config, [full()]), kv_caches)
