"""Where KV cannot safely be reused, the engine is refused, keeps entries private, or bypasses the cache."""

import shutil
import time

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest

from kvhal import SetupError
from kvhal.connectors.vllm import worker
from tests.connectors.vllm_simulation.engine import CHUNK, RECURRENT
from tests.tiny_models import random_prompt

PROMPT = random_prompt(0, 4 * CHUNK + 5)
OTHER_PROMPT = random_prompt(1, len(PROMPT))


def setting(section, name, value):
    return lambda config: setattr(getattr(config, section) if section else config, name, value)


def pooling(sequence, token="ALL"):
    pooler = PoolerConfig(seq_pooling_type=sequence, tok_pooling_type=token)
    return setting("model_config", "pooler_config", pooler)


@pytest.mark.parametrize(
    ("adjust", "message"),
    [
        (pooling("MEAN"), "pooling"),
        (pooling("CLS"), "pooling"),
        (pooling("LAST", "STEP"), "pooling"),
        (setting("attention_config", "use_non_causal", True), "non-causal"),
        (setting("parallel_config", "prefill_context_parallel_size", 2), "prefill context"),
        (setting("parallel_config", "distributed_executor_backend", "external_launcher"), "mp or ray"),
    ],
)
def test_an_engine_that_cannot_resume_from_a_hit_is_refused(start_engine, adjust, message):
    with pytest.raises(SetupError, match=message):
        start_engine(adjust=adjust)


@pytest.mark.parametrize(("step_tokens", "restored"), [(16, {"memory": 4 * 16}), (8, {})])
def test_a_state_is_saved_only_if_the_scheduler_ends_steps_on_its_blocks(start_engine, step_tokens, restored):
    engine = start_engine(groups=RECURRENT, ranks=1)
    engine.scheduler.cache_config.block_size = step_tokens  # As vLLM does to itself after the start.
    engine.serve(prompt := PROMPT[: 4 * 16 + 5])
    engine.scheduler.cache_config.block_size = 16
    engine.forget_device_cache()
    assert engine.serve(prompt) == restored


def test_pooling_of_the_last_token_hits(start_engine):
    engine = start_engine(adjust=pooling("LAST"))
    engine.serve(PROMPT)
    engine.forget_device_cache()
    assert engine.serve(PROMPT) == {"memory": 4 * CHUNK}


@pytest.mark.parametrize(
    "adjust",
    [setting("cache_config", "calculate_kv_scales", True), setting("", "weight_transfer_config", object())],
    ids=["fp8 scales", "weight transfer"],
)
def test_kv_that_differs_between_runs_stays_private(start_engine, tmp_path, adjust):
    first, second = (start_engine(adjust=adjust, disk_path=str(tmp_path)) for _ in range(2))
    first.serve(PROMPT, weights="one run's")
    first.flush()
    assert first.counts["written_records.disk"] == 8
    assert second.serve(PROMPT, weights="another run's") == {}
    first.forget_device_cache()
    assert first.serve(PROMPT, weights="one run's") == {"memory": 4 * CHUNK}


@pytest.fixture
def adapter(tmp_path):
    """Gives the options of a request for one of two adapters, which have the same id."""

    def write(name, value):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "adapter_config.json").write_text("{}")
        save_file({"lora_A": torch.full((8,), value)}, tmp_path / name / "adapter_model.safetensors")

    def options(name, weights=None, **fields):
        lora = LoRARequest(weights or name, 1, str(tmp_path / name), **fields)
        return {"lora_request": lora, "weights": weights or name}

    write("old", 1.0)
    write("new", 2.0)
    options.write = write
    return options


def test_an_adapter_under_an_id_that_is_taken_bypasses_the_cache(start_engine, tmp_path, adapter):
    engine, other = (start_engine(disk_path=str(tmp_path / "kv")) for _ in range(2))
    engine.serve(OTHER_PROMPT, **adapter("old"))
    engine.serve(PROMPT, **adapter("new", weights="old"))  # vLLM goes on with the one that it has loaded.
    engine.flush()
    assert other.serve(PROMPT, **adapter("new")) == {}
    other.forget_device_cache()
    assert other.serve(PROMPT, **adapter("new")) == {"memory": 4 * CHUNK}


def test_a_request_whose_adapter_is_replaced_under_it_saves_nothing_more(start_engine, tmp_path, adapter):
    engine = start_engine(disk_path=str(tmp_path / "kv"), step_tokens=2 * CHUNK, asynchronous=False)
    engine.scheduler.scheduler_config.long_prefill_token_threshold = CHUNK
    running = engine.add(PROMPT, **adapter("old"))
    engine.run_until(lambda: running.num_computed_tokens)
    saved_tokens = running.num_computed_tokens
    for _ in range(2):  # The first shares batches with `running`, so vLLM may run it with either adapter.
        assert engine.serve(OTHER_PROMPT, **adapter("new", load_inplace=True)) == {}
        engine.forget_device_cache()
    assert engine.serve(OTHER_PROMPT, **adapter("new", load_inplace=True)) == {"memory": 4 * CHUNK}
    engine.flush()
    other = start_engine(disk_path=str(tmp_path / "kv"))
    assert other.serve(PROMPT, **adapter("old")) == {"disk": saved_tokens}


def test_an_adapter_whose_files_change_bypasses_the_cache(start_engine, adapter):
    engine = start_engine()
    engine.serve(PROMPT, **adapter("old"))
    engine.forget_device_cache()
    adapter.write("old", 3.0)
    assert engine.serve(PROMPT, **adapter("old", weights="rewritten")) == {}
    assert engine.counts["stored_tokens"] == 4 * CHUNK


def test_an_adapter_newer_than_the_engine_stays_private(start_engine, tmp_path, adapter):
    engine = start_engine(disk_path=str(tmp_path / "kv"))
    adapter.write("late", 3.0)
    engine.serve(PROMPT, **adapter("late"))
    engine.flush()
    assert engine.counts["written_records.disk"] == 8
    assert start_engine(disk_path=str(tmp_path / "kv")).serve(PROMPT, **adapter("late")) == {}


def request_for(path, name="adapter", number=1, in_place=False):
    """The simulated model is the same for each, so that vLLM's stale blocks do not stop it."""
    return {"lora_request": LoRARequest(name, number, str(path), load_inplace=in_place)}


def stored_by(engine, prompt, **options):
    before = engine.counts["stored_tokens"]
    engine.serve(prompt, **options)
    return engine.counts["stored_tokens"] - before


@pytest.mark.parametrize("again", [{"in_place": True}, {"number": 2}], ids=["in place", "under a new id"])
def test_vllms_blocks_of_a_replaced_adapter_are_not_saved(start_engine, tmp_path, adapter, again):
    engine, longer = start_engine(), PROMPT + OTHER_PROMPT[:CHUNK]
    assert stored_by(engine, PROMPT, **request_for(tmp_path / "old")) == 4 * CHUNK
    adapter.write("old", 3.0)
    reloaded = request_for(tmp_path / "old", **again)
    assert stored_by(engine, longer, **reloaded) == 0
    assert stored_by(engine, OTHER_PROMPT, **reloaded) == 4 * CHUNK
    for unaffected in ({}, request_for(tmp_path / "new", number=3)):
        engine.serve(PROMPT, **unaffected)
        assert stored_by(engine, longer, **unaffected) == CHUNK
    engine.forget_device_cache()
    assert engine.serve(PROMPT, **reloaded) == {}
    assert stored_by(engine, longer, **reloaded) == CHUNK


def test_vllms_blocks_of_a_request_that_bypassed_the_cache_are_not_saved(start_engine, tmp_path, adapter):
    engine = start_engine()
    engine.serve(OTHER_PROMPT, **request_for(tmp_path / "old", "first"))
    engine.serve(PROMPT[: CHUNK - 1], **request_for(tmp_path / "new"))  # vLLM runs it with the first.
    assert stored_by(engine, PROMPT, **request_for(tmp_path / "new", number=2)) == 0


def test_vllms_blocks_that_outlive_a_reset_are_not_saved(start_engine):
    engine = start_engine(step_tokens=CHUNK, asynchronous=False)
    request = engine.add(PROMPT)
    engine.run_until(lambda: request.num_computed_tokens >= CHUNK)
    assert not engine.scheduler.reset_prefix_cache(reset_connector=True)
    engine.settle()
    assert stored_by(engine, PROMPT) == 0
    engine.forget_device_cache()
    assert engine.serve(PROMPT) == {}
    assert stored_by(engine, PROMPT + OTHER_PROMPT[:CHUNK]) == CHUNK


def repoint(folder):
    (folder / "current").unlink()
    (folder / "current").symlink_to("new")


def rename_over(folder):
    (folder / "old").rename(folder / "gone")
    (folder / "new").rename(folder / "old")


SWAPS = {
    "rewritten": lambda folder: shutil.copytree(folder / "new", folder / "old", dirs_exist_ok=True),
    "link repointed": repoint,
    "folder renamed over": rename_over,
    "file removed": lambda folder: (folder / "old/adapter_model.bin").unlink(),
}


@pytest.fixture(params=SWAPS)
def swap(request, tmp_path, adapter):
    """Makes `current` name other bytes."""
    (tmp_path / "current").symlink_to("old")
    (tmp_path / "old/adapter_model.bin").write_text("more weights")

    def swap():
        time.sleep(0.02)  # A file's times come from a coarse clock.
        SWAPS[request.param](tmp_path)

    return swap


def test_an_adapter_swapped_before_its_first_request_stays_private(start_engine, tmp_path, swap):
    """vLLM may have loaded it by then."""
    engine = start_engine(disk_path=str(tmp_path / "kv"))
    swap()
    engine.serve(PROMPT, **request_for(tmp_path / "current"))
    engine.flush()
    assert engine.counts["written_records.disk"] == 8
    assert (
        start_engine(disk_path=str(tmp_path / "kv")).serve(PROMPT, **request_for(tmp_path / "current")) == {}
    )


def test_a_request_whose_adapters_files_are_swapped_saves_nothing_more(start_engine, tmp_path, swap):
    engine = start_engine(step_tokens=CHUNK, asynchronous=False)
    running = engine.add(PROMPT, **request_for(tmp_path / "current", in_place=True))
    engine.run_until(lambda: running.num_computed_tokens)
    swap()
    engine.forget_device_cache()  # It fails if a dropped save still holds blocks.
    assert engine.counts["stored_tokens"] == CHUNK


def test_a_reload_beside_a_running_request_is_not_trusted(start_engine, tmp_path, adapter):
    """vLLM keeps one of a batch's requests for an adapter, which may be the one without `load_inplace`."""
    engine = start_engine(asynchronous=False)
    running = engine.add([3], max_tokens=1000, **request_for(tmp_path / "old"))
    engine.run_until(lambda: running.num_computed_tokens)
    adapter.write("old", 3.0)
    reloaded = request_for(tmp_path / "old", in_place=True)
    engine.run_until(engine.add(PROMPT, **reloaded).is_finished)
    engine.abort(running)
    engine.forget_device_cache()
    assert engine.counts["stored_tokens"] == 0
    assert stored_by(engine, PROMPT, **reloaded) == 4 * CHUNK


@pytest.mark.parametrize("second", ["old", "new"], ids=["overwritten", "another path"])
def test_an_id_that_stood_for_other_files_needs_load_inplace(start_engine, tmp_path, adapter, second):
    engine = start_engine()
    assert stored_by(engine, PROMPT, **request_for(tmp_path / "old", in_place=True)) == 4 * CHUNK
    adapter.write("old", 3.0)
    assert stored_by(engine, OTHER_PROMPT, **request_for(tmp_path / second)) == 0
    engine.forget_device_cache()
    assert stored_by(engine, OTHER_PROMPT, **request_for(tmp_path / second, in_place=True)) == 4 * CHUNK


def test_requests_that_load_two_adapters_in_turn_under_one_id_are_not_saved(start_engine, tmp_path, adapter):
    engine = start_engine(asynchronous=False)
    old, new = (request_for(tmp_path / name, in_place=True) for name in ("old", "new"))
    running = engine.add([3], max_tokens=1000, **old)
    engine.run_until(lambda: running.num_computed_tokens)
    for prompt in (PROMPT, OTHER_PROMPT):
        engine.run_until(engine.add(prompt, **new).is_finished)
    assert not running.is_finished()
    engine.abort(running)
    engine.settle()
    assert stored_by(engine, PROMPT, **new) == engine.counts["stored_tokens"] == 0
    assert stored_by(engine, random_prompt(2, len(PROMPT)), **new) == 4 * CHUNK


@pytest.mark.parametrize(("second_rank", "alike"), [(["other"], {"disk": 4 * CHUNK}), ([], {})])
def test_one_ranks_weights_count_in_the_keys_of_all(start_engine, tmp_path, monkeypatch, second_rank, alike):
    """The second rank stands for a host whose files differ, or changed during the start."""

    def start(second_rank):
        monkeypatch.setattr(
            worker, "loaded_weights", lambda config, _: [["own"], second_rank][config.parallel_config.rank]
        )
        return start_engine(disk_path=str(tmp_path))

    for engine in (start(second_rank), start(["own"])):
        assert engine.serve(PROMPT) == {}
        engine.flush()
    assert len(list(tmp_path.glob("*/*/*.kv"))) == 16
    assert start(second_rank).serve(PROMPT) == alike
