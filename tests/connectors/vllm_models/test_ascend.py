"""vLLM-Ascend's KV forms, rebuilt on the CPU after the source of 0.23.0.post1 and 0.35.0rc1."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from kvhal.config import Settings
from kvhal.connectors.vllm.refusals import accepted_groups
from kvhal.errors import SetupError
from tests.connectors.vllm_models import planning
from tests.connectors.vllm_models.engine import engine_config
from tests.connectors.vllm_models.planning import BLOCKS, RELEASE, build, full, interface, mla, plan

pytestmark = pytest.mark.main

BF16, INT8, FP16, FP32 = torch.bfloat16, torch.int8, torch.float16, torch.float32
KERNEL_TOKENS = 128
NOPE, ROPE, INDEX = ((1, 512), BF16), ((1, 64), BF16), ((1, 128), BF16)
INT8_INDEX, INDEX_SCALE, PACKED = ((1, 128), INT8), ((1, 1), FP16), ((1, 656), INT8)
# For each tensor of a layer's tuple, a token's shape and the dtype.
FORMS = {
    "k and v": [((2, 64), BF16)] * 2,
    "nope and rope": [NOPE, ROPE],
    "int8 nope and rope": [((1, 512), INT8), ROPE],
    "fused mla": [((1, 576), BF16)],
    "sparse 3": [NOPE, ROPE, INDEX],
    "sparse 4": [NOPE, ROPE, INT8_INDEX, INDEX_SCALE],
    "packed sparse 3": [PACKED, INT8_INDEX, INDEX_SCALE],
    "packed with no indexer": [PACKED],
    "indexer alone": [INT8_INDEX, INDEX_SCALE],
}


@dataclass(frozen=True, kw_only=True)
class AscendSpec(interface.MLAAttentionSpec):
    """Like vLLM-Ascend's, it replaces the page size that vLLM would derive from its other fields."""

    token_bytes: int

    @property
    def page_size_bytes(self):
        return self.block_size * self.token_bytes

    @classmethod
    def merge(cls, specs):
        assert len(set(specs)) == 1  # This is how vLLM learns that layers differ.
        return specs[0]


@pytest.fixture
def config(llama):
    config = engine_config(llama, **planning.SMALL)
    config.device_config.device_type = "npu"
    return config


def token_bytes(form):
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in form)


def layer_of(form, block_tokens=KERNEL_TOKENS):
    if form == FORMS["k and v"]:
        return full(block_size=block_tokens)
    width = sum(shape[1] for shape, _ in form)
    return mla(AscendSpec, block_size=block_tokens, head_size=width, token_bytes=token_bytes(form))


def aligned(size_bytes):
    """With a connector, each buffer is a slice of a larger one, cut at a boundary of 2 MiB."""
    buffer = torch.zeros(size_bytes + (2 << 20), dtype=INT8)
    return buffer[-buffer.data_ptr() % (2 << 20) :][:size_bytes]


def separate(form, rows):
    """Each tensor has a buffer of its own."""
    return tuple(
        aligned(rows * KERNEL_TOKENS * token_bytes([(shape, dtype)]))
        .view(dtype)
        .view(rows, KERNEL_TOKENS, *shape)
        for shape, dtype in form
    )


def alternating(form, rows, padding_bytes=0):
    """One buffer, in which the tensors take turns for each kernel block."""
    sizes = [KERNEL_TOKENS * token_bytes([part]) for part in form]
    slots = aligned(rows * (sum(sizes) + padding_bytes)).view(rows, -1)
    parts = slots[:, : sum(sizes)].split(sizes, dim=1)
    return tuple(
        part.view(dtype).unflatten(1, (KERNEL_TOKENS, *shape))
        for part, (shape, dtype) in zip(parts, form, strict=True)
    )


def register(planned, make):
    return {name: make() for group in planned.kv_cache_groups for name in group.layer_names}


@pytest.mark.parametrize("kernel_blocks", [1, 3])
@pytest.mark.parametrize("arrange", [separate, alternating])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_tuples_round_trip(config, form, arrange, kernel_blocks):
    planned = plan(config, [layer_of(form, kernel_blocks * KERNEL_TOKENS)] * 2)
    planning.require_round_trip(
        config, planned, register(planned, lambda: arrange(form, BLOCKS * kernel_blocks))
    )


def test_padded_kernel_blocks_round_trip(config):
    planned = plan(config, [full(block_size=384, page_size_padded=3 * (65536 + 512))] * 2)
    kv_caches = register(planned, lambda: alternating(FORMS["k and v"], 3 * BLOCKS, padding_bytes=512))
    planning.require_round_trip(config, planned, kv_caches)


def test_layers_with_and_without_an_indexer_round_trip(config):
    forms = [FORMS["sparse 4"], FORMS["nope and rope"]]
    planned = plan(config, [layer_of(form) for form in forms])
    kv_caches = {f"model.layers.{at}.attn": separate(form, BLOCKS) for at, form in enumerate(forms)}
    planning.require_round_trip(config, planned, kv_caches)


def test_an_indexer_with_more_rows_than_its_layer_round_trips(config):
    """Under decode-context parallelism each rank keeps the whole indexer, but only its share of the rest."""
    planned = plan(config, [layer_of([NOPE, ROPE, INDEX, INDEX])])
    kv_caches = register(planned, lambda: separate([NOPE, ROPE], BLOCKS) + separate([INDEX], 2 * BLOCKS))
    planning.require_round_trip(config, planned, kv_caches)


def test_overlapping_views_are_refused(config):
    form = [INT8_INDEX, ((1, 1), FP32)]
    planned = plan(config, [layer_of(form)])
    keys, scales = alternating(form, BLOCKS)
    both = keys.as_strided((BLOCKS, KERNEL_TOKENS, 1, 132), (keys.stride(0), 132, 132, 1))
    with pytest.raises(SetupError, match=r"model\.layers\.0\.attn: it has overlapping views"):
        build(config, planned, register(planned, lambda: (keys, scales, both)))


@pytest.mark.parametrize(
    ("option", "on", "off"),
    [
        ("enable_kvpp", True, "false"),
        ("hamming_sparse", {"enabled": True}, {"enabled": False}),
        ("sparse_kv_offload_config", {"enabled": True}, {}),
    ],
)
def test_options_that_move_kv_are_refused(config, option, on, off):
    planned = plan(config, [mla()])
    config.additional_config = {option: off}
    assert accepted_groups(config, planned, Settings())
    config.additional_config = {option: on}
    with pytest.raises(SetupError, match=option):
        accepted_groups(config, planned, Settings())


def test_layerwise_buffer_reuse_is_refused(config):
    planned = plan(config, [mla()])
    planned.kv_transfer_config = SimpleNamespace(
        kv_connector_extra_config={"_layerwise_reuse_layout": object()}
    )
    with pytest.raises(SetupError, match="layerwise buffer reuse"):
        accepted_groups(config, planned, Settings())


def test_recurrent_layers_are_refused(config):
    who = "vLLM-Ascend" if RELEASE >= (0, 32) else r"vLLM 0\.23\S*"
    with pytest.raises(SetupError, match=f"{who} cannot recompute a failed load"):
        accepted_groups(config, plan(config, [full(), planning.recurrent()]), Settings())
