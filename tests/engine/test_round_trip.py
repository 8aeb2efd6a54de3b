import pytest
import torch

from kvhal import Media, Prompt
from kvhal.hal import SKIP
from tests.engine.rig import CHUNK, RECORD_BYTES, Layers, Rig, round_trip, tokens_of


def test_memory_then_disk_through_a_small_pool(sim, tmp_path):
    round_trip(sim, tmp_path)


@pytest.mark.parametrize("kernel", ["native", "torch"])
def test_the_variable_selects_the_kernel(cpu, tmp_path, monkeypatch, kernel):
    monkeypatch.setenv("KVHAL_TRANSFER", kernel)
    assert round_trip(cpu, tmp_path) == {kernel}


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (0, 2, 1, 3), (2, 1, 0, 3), (1, 2, 0, 3)])
@pytest.mark.parametrize("padding_bytes", [0, 6])
def test_every_layout_round_trips_and_leaves_other_blocks_alone(device, open_rig, order, padding_bytes):
    rig, prompt = open_rig(device, Layers(order=order, padding_bytes=padding_bytes)), tokens_of(1, 3)
    rig.store(prompt)
    assert rig.restore(prompt).tokens == 3 * CHUNK


def test_a_result_and_the_counters_say_what_moved(cpu, open_rig):
    rig, prompt, payload_bytes = open_rig(cpu), tokens_of(1, 5), CHUNK * 2 * 2 * 32
    first, second = rig.store(prompt[: 2 * CHUNK]), rig.store(prompt)
    assert (first.tokens, second.tokens, rig.store(prompt).tokens) == (2 * CHUNK, 3 * CHUNK, 0)
    assert second.size_bytes == 3 * payload_bytes
    result = rig.restore(prompt, start_token=CHUNK + 4)
    assert (result.tokens, result.failure, result.failed_at) == (5 * CHUNK, None, None)
    assert result.tokens_by_tier == {"memory": 4 * CHUNK - 4}
    assert +rig.cache.stats() == {
        "stored_tokens": 5 * CHUNK,
        "stored_bytes": 5 * payload_bytes,
        "restored_tokens.memory": 4 * CHUNK - 4,
        "restored_bytes": payload_bytes * 15 // 4,
        "pool_bytes": 1 << 20,
        "pool_used_bytes": 5 * RECORD_BYTES,
    }


@pytest.mark.parametrize("start_token", [4, CHUNK, 2 * CHUNK + 12, 3 * CHUNK, 4 * CHUNK])
def test_blocks_before_the_start_are_left_alone(device, open_rig, start_token):
    rig, prompt = open_rig(device), tokens_of(1, 3)
    rig.store(prompt)
    assert rig.restore(prompt, start_token).tokens == max(3 * CHUNK, start_token)


WINDOWS = {
    "state": Layers(count=1, block_tokens=CHUNK, token_bytes=8, window_tokens=1),
    "short window": Layers(window_tokens=6),
    "long window": Layers(block_tokens=8, token_bytes=200, window_tokens=2 * CHUNK + 3),
}


@pytest.mark.parametrize("group", WINDOWS)
def test_windows_and_states_at_n_chunks_and_one_token_either_side(device, open_rig, group):
    rig = open_rig(device, Layers(), WINDOWS[group])
    for name, (extra, chunks) in enumerate([(-1, 3), (0, 4), (1, 4)]):
        prompt = tokens_of(name, 4, extra)
        assert rig.store(prompt).tokens == rig.shard.lookup(prompt) == chunks * CHUNK
        assert rig.restore(prompt).tokens == chunks * CHUNK
        # An engine computes the last token, so it asks for the rest.
        hit = rig.shard.lookup(prompt[:-1])
        assert hit == (4 if extra == 1 else 3) * CHUNK
        assert rig.restore(prompt[:hit]).tokens == rig.restore(prompt[:hit], CHUNK + 16).tokens == hit


def test_a_hit_ends_only_where_every_group_can_resume(device, open_rig):
    rig, prompt = open_rig(device, Layers(), WINDOWS["state"]), tokens_of(1, 6)
    attention, states = rig.compute(prompt)
    rig.shard.store(prompt, [attention, [SKIP, states[1], SKIP, states[3], SKIP, SKIP]]).result()
    hits = [rig.shard.lookup(prompt[: chunks * CHUNK]) // CHUNK for chunks in range(7)]
    assert hits == [0, 0, 2, 2, 4, 4, 4]
    assert rig.restore(prompt[: 4 * CHUNK]).tokens == 4 * CHUNK
    # The state after chunk 4 was not loaded, so the attention that was is of no use.
    beyond = rig.restore(prompt)
    assert (beyond.tokens, beyond.failure) == (0, "missing")


def test_each_shard_gets_its_own_bytes_and_replicas_share(device, open_rig, tmp_path):
    prompt = tokens_of(1, 3)
    for shard in ("0", "1"):
        with Rig(device, shard=shard, disk_path=tmp_path) as rig:
            assert rig.shard.lookup(prompt) == 0
            rig.store(prompt)
    for shard in ("0", "1"):
        assert open_rig(device, shard=shard, disk_path=tmp_path).restore(prompt).tokens == 3 * CHUNK


def test_the_chunk_is_rounded_up_to_every_groups_blocks(cpu, open_rig):
    rig, prompt = open_rig(cpu, Layers(block_tokens=6), Layers(block_tokens=4)), tokens_of(1, 4)
    assert rig.shard.chunk_tokens == 24
    assert rig.store(prompt).tokens == rig.restore(prompt).tokens == 48


def test_tokens_and_block_ids_may_be_tensors(cpu, open_rig):
    rig, prompt = open_rig(cpu), tokens_of(1, 2)
    assert rig.shard.store(torch.tensor(prompt), torch.tensor(rig.compute(prompt)[0])).result().tokens
    assert rig.restore(prompt).tokens == 2 * CHUNK


TOKENS = tokens_of(1, 4)
IMAGE = Media(2 * CHUNK + 3, 20, "abcdef")


@pytest.mark.parametrize("tier", ["memory", "disk"])
@pytest.mark.parametrize(
    ("stored", "other", "shared_chunks"),
    [
        pytest.param({"adapter": "a"}, {"adapter": "b"}, 0, id="another adapter"),
        pytest.param({"adapter": "a"}, {}, 0, id="no adapter"),
        pytest.param({"salt": "a"}, {"salt": "b"}, 0, id="another salt"),
        pytest.param({"salt": "a"}, {"adapter": "a"}, 0, id="a salt is no adapter"),
        pytest.param({"media": [IMAGE]}, {"media": [Media(35, 20, "Abcdef")]}, 2, id="another image, first"),
        pytest.param({"media": [IMAGE]}, {"media": [Media(35, 20, "abcdeF")]}, 2, id="another image, last"),
        pytest.param({"media": [IMAGE]}, {}, 2, id="no image"),
    ],
)
def test_the_same_tokens_miss_with(cpu, open_rig, tmp_path, tier, stored, other, shared_chunks):
    rig = open_rig(cpu, disk_path=tmp_path)
    rig.store(Prompt(TOKENS, **stored))
    if tier == "disk":
        rig.cache.close()
        rig = open_rig(cpu, disk_path=tmp_path)
    assert rig.shard.lookup(Prompt(TOKENS, **other)) == shared_chunks * CHUNK
    assert rig.restore(Prompt(TOKENS, **stored)).tokens_by_tier == {tier: 4 * CHUNK}
    assert rig.restore(Prompt(TOKENS, **other)).tokens == shared_chunks * CHUNK


@pytest.mark.parametrize(
    ("layers", "settings", "hits"),
    [
        pytest.param(Layers(dtype=torch.bfloat16), {}, False, id="a dtype of equal width"),
        pytest.param(Layers(order=(0, 2, 1, 3)), {}, False, id="axes reordered"),
        pytest.param(Layers(block_tokens=8), {}, False, id="block size"),
        pytest.param(Layers(window_tokens=CHUNK), {}, False, id="a window"),
        pytest.param(Layers(), {"model": "other"}, False, id="model"),
        pytest.param(Layers(), {"namespace": "other"}, False, id="namespace"),
        pytest.param(Layers(), {"chunk_tokens": 2 * CHUNK}, False, id="chunk size"),
        pytest.param(Layers(), {"blocks": 37}, True, id="number of blocks"),
        pytest.param(Layers(order=(0, 1, 2, 3)), {}, True, id="K and V packed together"),
    ],
)
def test_deployments_that_share_a_folder_and_differ_in(cpu, open_rig, tmp_path, layers, settings, hits):
    with Rig(cpu, disk_path=tmp_path) as rig:
        rig.store(TOKENS)
    other = open_rig(cpu, layers, disk_path=tmp_path, **settings)
    assert other.shard.lookup(TOKENS) == other.restore(TOKENS).tokens == len(TOKENS) * hits
