"""Which engines share entries, and which ranks hold the same bytes. No engine is started."""

import shutil

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvhal.config import load_settings
from kvhal.connectors.vllm import versions
from kvhal.connectors.vllm.identity import loaded_weights, model_identity, shard_name
from kvhal.errors import SetupError
from kvhal.hal import device_of
from tests.connectors.vllm_models import models, planning
from tests.connectors.vllm_models.engine import engine_config
from tests.connectors.vllm_models.planning import full, mla, plan

pytestmark = pytest.mark.main


def identity_of(config, groups, settings):
    weights = loaded_weights(config, settings)
    return model_identity(config, groups, device_of(torch.zeros(1)), settings, weights)


def identity(model, settings=None, **arguments):
    config = engine_config(model, **planning.SMALL | arguments)
    groups = versions.cached_groups(config, plan(config, [full()] * 2))
    return identity_of(config, groups, load_settings(settings))


def rope(**parameters):
    return {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | parameters}}


def test_weights_are_known_by_content(llama, tmp_path):
    copy = str(shutil.copytree(llama, tmp_path / "copy"))
    assert identity(copy) == identity(llama)
    models.llama(copy, seed=1)
    assert identity(copy) != identity(llama)


@pytest.mark.parametrize(
    "change",
    [
        rope(rope_theta=500000.0),
        rope(rope_type="linear", factor=2.0),
        {"kv_cache_dtype": "fp8"},
        {"dtype": "float16"},
        {"tensor_parallel_size": 2},
        {"additional_config": {"enable_kv_nz": True}},
    ],
    ids=str,
)
def test_a_setting_that_changes_kv_changes_the_keys(llama, change):
    assert identity(llama, **change) != identity(llama)


@pytest.mark.parametrize(
    "change",
    [rope(), {"max_model_len": 96}, {"max_num_seqs": 7}, {"num_gpu_blocks_override": 40}, {"seed": 5}],
    ids=str,
)
def test_other_settings_keep_the_keys(llama, change):
    assert identity(llama, **change) == identity(llama)


def test_the_longest_prompt_counts_where_rope_depends_on_it(llama):
    dynamic = rope(rope_type="dynamic", factor=2.0)
    assert identity(llama, **dynamic, max_model_len=96) != identity(llama, **dynamic)


def test_weights_that_cannot_be_read_need_a_namespace_to_be_shared(llama, tmp_path):
    streamed, disk = {"load_format": "tensorizer"}, {"disk_path": str(tmp_path)}
    assert identity(llama, **streamed) != identity(llama, **streamed)
    with pytest.raises(SetupError, match="Set namespace"):
        identity(llama, disk, **streamed)
    named = disk | {"namespace": "release 7"}
    assert identity(llama, named, **streamed) == identity(llama, named, **streamed)


def shards(config, planned):
    """For each rank, the first rank that has its shard's name."""
    names = []
    for rank in range(config.parallel_config.world_size):
        config.parallel_config.rank = rank
        names.append(shard_name(config, versions.replicas(config, planned)))
    return [names.index(name) for name in names]


@pytest.mark.parametrize(
    ("family", "tp", "pp", "dcp", "expected"),
    [
        ("gqa", 2, 1, 1, [0, 1]),
        ("gqa", 4, 1, 1, [0, 0, 2, 2]),
        ("gqa", 4, 1, 2, [0, 1, 2, 3]),
        ("gqa", 2, 2, 1, [0, 1, 2, 3]),
        ("mla", 4, 1, 1, [0, 0, 0, 0]),
        ("mla", 2, 2, 1, [0, 0, 2, 2]),
        ("mla", 4, 1, 4, [0, 1, 2, 3]),
    ],
)
def test_shards_and_block_spans(llama, tmp_path, family, tp, pp, dcp, expected):
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "decode_context_parallel_size": dcp}
    if family == "mla":
        model, layer, architecture = models.mla(tmp_path), mla(), "DeepseekV2ForCausalLM"
    else:
        model, layer, architecture = llama, full(num_kv_heads=1), "LlamaForCausalLM"
    arguments = planning.SMALL | sizes | {"max_model_len": 600, "num_gpu_blocks_override": 40}
    config = engine_config(model, architectures=[architecture], **arguments)
    planned = plan(config, [layer] * 2)
    assert shards(config, planned) == expected
    (group,) = versions.cached_groups(config, planned)
    assert group.block_tokens == planning.spec_of(layer).block_size * dcp

    config.kv_transfer_config, config.cache_config.num_gpu_blocks = None, planned.num_blocks
    config.cache_config.enable_prefix_caching = False
    block_tokens, hash_tokens = resolve_kv_cache_block_sizes(planned, config)
    scheduler = Scheduler(config, planned, StructuredOutputManager(config), block_tokens, hash_tokens)
    scheduler.add_request(Request("0", [5] * 513, SamplingParams(), None))
    (new,) = scheduler.schedule().scheduled_new_reqs
    assert len(new.block_ids[0]) == 512 // group.block_tokens + 1


def test_ranks_are_not_replicas_if_any_layer_has_more_heads(llama):
    config = engine_config(llama, **planning.SMALL, tensor_parallel_size=4)
    assert shards(config, plan(config, [full(num_kv_heads=1), full(num_kv_heads=2)])) == [0, 1, 2, 3]


def test_ranks_are_not_replicas_if_some_layers_count_their_heads_apart(tmp_path):
    """With 2 and 4 heads over four ranks, each rank has one of either kind; only the first is a copy."""
    model = models.llama(tmp_path, swa_num_key_value_heads=4)
    config = engine_config(model, **planning.SMALL, tensor_parallel_size=4)
    assert shards(config, plan(config, [full(num_kv_heads=1)] * 2)) == [0, 1, 2, 3]


def test_a_private_identity_is_the_same_on_every_rank_of_a_run(llama):
    config = engine_config(llama, **planning.SMALL, load_format="tensorizer", tensor_parallel_size=2)
    groups, found = versions.cached_groups(config, plan(config, [full()] * 2)), set()
    for config.parallel_config.rank in range(2):
        found.add(identity_of(config, groups, load_settings(None)))
    assert len(found) == 1
