"""Where KV cannot safely be reused, the engine is refused, keeps entries private, or bypasses the cache."""

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest

from kvhal import SetupError
from tests.connectors.vllm_simulation.engine import CHUNK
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
    engine.serve(OTHER_PROMPT, **adapter("new", load_inplace=True))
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
