"""What a request brings beside its tokens is part of its keys."""

import shutil
from itertools import permutations

import pytest
import torch
from PIL import Image

from tests.connectors.vllm.server import connector
from tests.connectors.vllm_models import models
from tests.connectors.vllm_models.engine import Engine, new_prompt

HIT = 512


@pytest.fixture(scope="module")
def engine(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    shutil.copytree(models.lora_adapter(folder / "first", 1), folder / "copy of first")
    models.lora_adapter(folder / "second", 2)
    features = {"enable_lora": True, "enable_prompt_embeds": True}
    with Engine(folder, llama, connector(memory_size="16MiB"), **features) as engine:
        yield engine


def require_kept_apart(engine, variants):
    """Each misses what the others stored, and then restores its own. Returns the own hits."""
    own = []
    for variant in variants:
        engine.wipe_device()
        assert engine.run(**variant).cached_tokens == 0
        own.append(engine.run(**variant))
        assert (own[-1].cached_tokens, own[-1].restored) == (HIT, {})
    for variant, expected in zip(variants, own, strict=True):
        require_restored(engine, variant, expected)
    return own


def require_restored(engine, variant, expected):
    engine.wipe_device()
    run = engine.run(**variant)
    assert (run.cached_tokens, run.restored) == (HIT, {"memory": HIT})
    assert (run.kv, run.answer) == (expected.kv, expected.answer)


def all_differ(runs):
    return all(one.kv != other.kv and one.answer != other.answer for one, other in permutations(runs, 2))


def test_an_adapter_is_known_by_content(engine):
    prompt = new_prompt(HIT + 9)

    def under(name, number):
        return {"prompt": prompt, "lora": (name, number, str(engine.folder / name))}

    own = require_kept_apart(engine, [under("first", 1), under("second", 2), {"prompt": prompt}])
    assert all_differ(own)
    require_restored(engine, under("copy of first", 3), own[0])


def test_prompt_embeddings_are_known_by_content(engine):
    first = torch.randn(HIT + 9, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    second = first.clone()
    second[3] *= -1
    assert all_differ(
        require_kept_apart(engine, [{"prompt": {"prompt_embeds": rows}} for rows in (first, second)])
    )


def test_tenants_with_other_salts_share_nothing(engine):
    prompt = {"prompt_token_ids": new_prompt(HIT + 9)}
    require_kept_apart(
        engine, [{"prompt": prompt | salt} for salt in ({}, {"cache_salt": "a"}, {"cache_salt": "b"})]
    )


def test_after_a_sleep_earlier_entries_miss_and_later_ones_hit(engine):
    """The weights may have been changed meanwhile."""
    variants = [{"prompt": new_prompt(HIT + 9)}]
    require_kept_apart(engine, variants)
    engine.sleep_and_wake()
    require_kept_apart(engine, variants)


def start_with_images(folder, **arguments):
    """An engine, and two requests that differ only in their image."""
    text = {"prompt_token_ids": new_prompt(HIT + 9 - 32)}
    images = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    variants = [{"prompt": text | {"multi_modal_data": {"image": image}}} for image in images]
    names = ["Blip2ForConditionalGeneration", "LlamaForCausalLM"]
    model, transfer = models.blip2(folder / "model"), connector(memory_size="16MiB")
    return Engine(
        folder, model, transfer, skip_tokenizer_init=False, architectures=names, **arguments
    ), variants


def test_an_image_is_known_by_content(tmp_path):
    engine, variants = start_with_images(tmp_path)
    with engine:
        assert all_differ(require_kept_apart(engine, variants))


def test_an_image_that_vllm_knows_only_by_a_counter_bypasses_the_cache(tmp_path):
    engine, variants = start_with_images(tmp_path, enable_prefix_caching=False, mm_processor_cache_gb=0)
    with engine:
        assert [engine.run(**variant).counts["stored_tokens"] for variant in variants] == [0, 0]
        assert engine.run(new_prompt(HIT + 9)).counts["stored_tokens"] == HIT
    assert engine.log().count("Requests with media bypass the cache") == 1


def test_vllms_stale_blocks_are_not_saved_for_an_adapter_that_was_reloaded_in_place(engine):
    path, prompt = models.lora_adapter(engine.folder / "reloaded", 3), new_prompt(HIT + 9)
    engine.wipe_device()
    engine.run(prompt, lora=("reloaded", 4, path))
    old = engine.run(prompt, lora=("reloaded", 4, path))
    shutil.copytree(models.lora_adapter(engine.folder / "update", 4), path, dirs_exist_ok=True)
    reloaded = {"prompt": prompt, "lora": ("reloaded", 4, path, None, True)}
    stale = engine.run(**reloaded)
    assert (stale.cached_tokens, stale.restored, stale.kv) == (HIT, {}, old.kv)
    (own,) = require_kept_apart(engine, [reloaded])
    assert all_differ([old, own])
    assert engine.log().count("adapter 'reloaded' may have been replaced") == 1
