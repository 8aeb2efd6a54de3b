import pytest
import torch

from kvhal import Cache, Group, SetupError
from kvhal.hal import SKIP, UnavailableError
from kvhal_backends.sim import SimDevice
from tests.engine.rig import CHUNK, Layers, records_in, tokens_of

KV = torch.zeros(8, 4, 16)
PROMPT = tokens_of(1, 1)


@pytest.mark.parametrize(
    ("tensors", "options", "message"),
    [
        ([KV], {"block_tokens": 0}, "block_tokens is 0"),
        ([KV], {"block_tokens": "4"}, "block_tokens is '4'"),
        ([KV], {"window_tokens": 0}, "window_tokens is 0"),
        ([KV], {"block_axis": 3}, "no blocks on axis 3"),
        ([(KV, KV)], {}, "holds a tuple"),
        ([], {}, "at least one"),
        ([torch.zeros(1, 4).expand(8, 4)], {}, "holds some bytes twice"),
    ],
)
def test_a_layout_that_cannot_be_copied_is_refused(tensors, options, message):
    with pytest.raises(SetupError, match=message):
        Group(tensors, **{"block_tokens": 4, **options})


@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([KV], {}, "takes a Group"),
        (KV, {}, "takes a Group"),
        ([], {}, "takes a Group"),
        (Group([KV], 4), {"model": ""}, "model is empty"),
        (Group([KV], 4), {"shard": 0}, "shard is 0"),
        (Group([KV], 4), {"name": None}, "name is None"),
        (Group([KV], 4), {}, "takes 20 KiB, but this process's pool has 16 KiB; raise memory_size"),
    ],
)
def test_attach_refuses(cpu, groups, options, message):
    with Cache(cpu, memory_size="16KiB") as cache, pytest.raises(SetupError, match=message):
        cache.attach(groups, **{"model": "m", **options})


def test_attach_refuses_the_tensors_of_another_device():
    with Cache(SimDevice(), memory_size="1MiB") as cache, pytest.raises(SetupError, match="device_of"):
        cache.attach(Group([KV], 4), model="m")


def test_a_cache_that_cannot_work_is_refused_at_the_start(cpu, tmp_path):
    (tmp_path / "file").touch()
    for device, settings, kind, message in [
        ("cpu", {}, SetupError, "the device is 'cpu'"),
        (cpu, {"memory_sise": "1GiB"}, SetupError, "did you mean memory_size"),
        (cpu, {"disk_path": tmp_path / "file"}, SetupError, "cannot be made a folder"),
        (cpu, {"disk_path": tmp_path, "disk_size": "1MiB"}, SetupError, "give 2 MiB or more"),
        (cpu, {"transfer": "warp"}, UnavailableError, "no kernel 'warp'"),
        (None, {"platform": "abacus"}, UnavailableError, "no platform 'abacus'"),
    ]:
        with pytest.raises(kind, match=message):
            Cache(device, memory_size="1MiB", **settings)


@pytest.mark.parametrize("method", ["store", "restore"])
@pytest.mark.parametrize(
    ("prompt", "block_ids", "message"),
    [
        (PROMPT, [0, 1, 2], "has 3 ids|has no block for"),
        (PROMPT, [0, 1, 2, 128], "no block 128"),
        (PROMPT, [0, 1, 2, -2], "no block -2"),
        (PROMPT, [[0, 1, 2, 3.0]], "no block 3.0"),
        (PROMPT, [[0, 1, 2, 3]] * 2, "2 block tables for 1 groups"),
        ([-1] * CHUNK, range(4), "whole numbers"),
        ([2**32] * CHUNK, range(4), "whole numbers"),
        ([PROMPT], range(4), "flat list"),
        ("some text", range(4), "whole numbers"),
    ],
)
def test_bad_tokens_and_blocks_raise_at_once(cpu, open_rig, method, prompt, block_ids, message):
    with pytest.raises(ValueError, match=message):
        getattr(open_rig(cpu).shard, method)(prompt, block_ids)


@pytest.mark.parametrize(
    ("block_ids", "start_token", "message"),
    [
        ([0, 1, 1, 3], 0, "block 1 is in a table twice"),
        ([0, SKIP, 2, 3], 0, "has no block for"),
        (range(4), -4, "start_token is -4"),
        (range(4), 3, "start_token is 3"),
        (range(4), 4.0, "start_token is 4.0"),
    ],
)
def test_restore_refuses(cpu, open_rig, block_ids, start_token, message):
    with pytest.raises(ValueError, match=message):
        open_rig(cpu).shard.restore(PROMPT, block_ids, start_token=start_token)


@pytest.mark.parametrize("prompt", [[], PROMPT[:-1]])
def test_a_prompt_shorter_than_a_chunk_moves_nothing(cpu, open_rig, prompt):
    shard = open_rig(cpu).shard
    results = [shard.store(prompt, []).result(), shard.restore(prompt, []).result()]
    assert [(result.tokens, result.failure, result.kernel) for result in results] == [(0, None, None)] * 2
    assert shard.lookup(prompt) == 0


def test_a_closed_cache_says_so(cpu, open_rig, tmp_path):
    rig = open_rig(cpu, disk_path=tmp_path)
    rig.store(PROMPT)
    rig.cache.close()
    for use in (rig.shard.lookup, rig.store, rig.restore):
        with pytest.raises(ValueError, match="the cache is closed"):
            use(PROMPT)
    assert rig.count("stored_tokens") == CHUNK


def test_names_stay_text_and_fit_a_record(cpu, open_rig, tmp_path):
    name, folder = '../\n"\ud800' + "\U0001f600" * 1000, tmp_path / "a b; $(é) *"
    rig = open_rig(cpu, Layers(), model=name, shard=name, namespace=name, disk_path=folder)
    rig.store(PROMPT)
    rig.assert_idle()
    assert (len(records_in(folder)), list(tmp_path.iterdir())) == (1, [folder])
