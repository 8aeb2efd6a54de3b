"""A tiny Llama under `vllm serve`: whatever happens to the cache, the answer is vLLM's own."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.connectors.vllm.server import Server, connector, eventually
from tests.tiny_models import random_prompt, tiny_llama

CHUNK = 128  # Also vLLM's block on the CPU, so its own hits end where kvhal's do.
RECORD_BYTES = CHUNK * 2 * 2 * 2 * 64 * 4 + 4096
POOL_RECORDS = 6
FLAGS = ("--dtype", "float32", "--max-model-len", "8192", "--kv-cache-memory-bytes", str(24 << 20))
seeds = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(folder):
    tiny_llama().save_pretrained(folder / "model")
    settings = {"memory_size": f"{POOL_RECORDS * RECORD_BYTES}B", "chunk_tokens": CHUNK, "timeout": "2s"}
    config = connector(**settings, disk_path=str(folder / "tier"), save_decode=True)
    with Server(folder / "model", config, folder / "log", *FLAGS, "--skip-tokenizer-init") as running:
        yield running


def records(folder):
    return set(folder.glob("tier/*/*/*.kv"))


def stored_prompt(server, folder, chunks):
    """A new prompt, vLLM's own answer to it after a hit, and its record files from first to last."""
    prompt, before = random_prompt(next(seeds), chunks * CHUNK + 3), records(folder)
    assert server.complete(prompt).cached_tokens == 0
    eventually(lambda: len(records(folder) - before) == chunks, "the records")
    own_hit = server.complete(prompt)
    assert own_hit.cached_tokens == chunks * CHUNK
    files = sorted(records(folder) - before, key=lambda file: -file.stat().st_mtime_ns)
    return prompt, own_hit, files


def leave_only_on_disk(server, folder):
    """Another prompt fills the pool, and the blocks that the first one had."""
    server.forget_device_cache()
    stored_prompt(server, folder, 2 * POOL_RECORDS)
    server.forget_device_cache()


def own_answer_after_hit(server, prompt, chunks):
    """What vLLM answers when its own cache holds that many chunks; a new salt keeps kvhal's entries out."""
    salt = f"reference-{next(seeds)}"
    # Of the same length, as on some processors a token's last bits depend on the size of its batch.
    other_end = [*prompt[: chunks * CHUNK], *[1] * (len(prompt) - chunks * CHUNK)]
    server.complete(other_end, max_tokens=1, cache_salt=salt)
    answer = server.complete(prompt, cache_salt=salt)
    assert answer.cached_tokens == chunks * CHUNK
    return answer


def restored(server, tier):
    return server.metric("vllm:kvhal_restored_tokens_total", tier=tier)


def test_a_prompt_ten_times_the_full_pool_is_restored_whole(server, folder):
    prompt, own_hit, _ = stored_prompt(server, folder, 10 * POOL_RECORDS)
    leave_only_on_disk(server, folder)
    assert server.metric("vllm:kvhal_pool_used_bytes") == POOL_RECORDS * RECORD_BYTES
    before = restored(server, "disk")
    answer = server.complete(prompt)
    assert (answer, answer.cached_tokens) == (own_hit, own_hit.cached_tokens)
    assert restored(server, "disk") - before == own_hit.cached_tokens


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def cut_short(file):
    os.truncate(file, RECORD_BYTES - 1)


@pytest.mark.parametrize(("damage", "chunk"), [(flip_a_byte, 2), (flip_a_byte, 0), (cut_short, 3)])
def test_a_damaged_record_is_counted_recomputed_and_stored_afresh(server, folder, damage, chunk):
    prompt, _, files = stored_prompt(server, folder, 4)
    baseline, whole = own_answer_after_hit(server, prompt, chunk), files[chunk].read_bytes()
    leave_only_on_disk(server, folder)
    damage(files[chunk])
    damaged = files[chunk].read_bytes()
    failures, served = (
        server.metric("vllm:kvhal_failed_restores_total", reason="corrupt"),
        restored(server, "disk"),
    )

    assert server.complete(prompt) == baseline

    assert server.metric("vllm:kvhal_failed_restores_total", reason="corrupt") == failures + 1
    assert restored(server, "disk") == served + chunk * CHUNK
    eventually(lambda: files[chunk].exists() and files[chunk].read_bytes() != damaged, "a new record")
    assert files[chunk].stat().st_size == len(whole)
    own_hit = server.complete(prompt)
    leave_only_on_disk(server, folder)
    answer = server.complete(prompt)
    assert (answer.tokens, answer.cached_tokens) == (own_hit.tokens, 4 * CHUNK)


def test_a_missing_record_ends_the_hit(server, folder):
    prompt, _, files = stored_prompt(server, folder, 4)
    baseline = own_answer_after_hit(server, prompt, 2)
    leave_only_on_disk(server, folder)
    files[2].unlink()
    answer = server.complete(prompt)
    assert (answer, answer.cached_tokens) == (baseline, 2 * CHUNK)


def test_a_read_that_never_returns_is_given_up_and_hits_resume(server, folder):
    other, other_hit, _ = stored_prompt(server, folder, 2)
    prompt, _, files = stored_prompt(server, folder, 3)
    baseline = own_answer_after_hit(server, prompt, 1)
    leave_only_on_disk(server, folder)
    files[1].unlink()
    os.mkfifo(files[1])  # Opening it blocks, as on a file server that has gone away.
    try:
        assert server.complete(prompt) == baseline
        assert server.metric("vllm:kvhal_failed_restores_total", reason="timeout") == 1
    finally:
        os.close(os.open(files[1], os.O_RDWR))
        files[1].unlink(missing_ok=True)

    def healthy():
        server.complete([5, 6, 7], max_tokens=1)  # Figures travel with steps.
        return server.metric("vllm:kvhal_tier_healthy", tier="disk") == 1

    eventually(healthy, "the tier to recover")
    answer = server.complete(other)
    assert (answer, answer.cached_tokens) == (other_hit, 2 * CHUNK)


def test_only_the_same_cache_salt_hits(server):
    prompt = random_prompt(next(seeds), 2 * CHUNK + 3)
    server.complete(prompt, cache_salt="tenant-a")
    for options, cached in [
        ({"cache_salt": "tenant-a"}, 2 * CHUNK),
        ({"cache_salt": "tenant-b"}, 0),
        ({}, 0),
    ]:
        server.forget_device_cache()
        assert server.complete(prompt, **options).cached_tokens == cached


def test_many_questions_at_once_get_the_same_answers_cold_and_warm(server):
    shared = random_prompt(next(seeds), 3 * CHUNK)
    prompts = [shared + random_prompt(next(seeds), 2 * CHUNK + length) for length in range(1, 13)]
    with ThreadPoolExecutor(len(prompts)) as clients:
        cold = list(clients.map(server.complete, prompts))
        server.forget_device_cache()
        before = restored(server, "disk") + restored(server, "memory")
        warm = list(clients.map(server.complete, prompts))
    assert [answer.tokens for answer in warm] == [answer.tokens for answer in cold]
    assert {answer.cached_tokens for answer in warm} == {5 * CHUNK}
    assert restored(server, "disk") + restored(server, "memory") - before >= (3 + 2 * len(prompts)) * CHUNK


def test_the_next_turn_of_a_chat_hits_the_previous_answer(server):
    prompt = random_prompt(next(seeds), 2 * CHUNK - 10)
    turn = prompt + server.complete(prompt, max_tokens=11).tokens + [9, 9]
    own_hit = server.complete(turn)
    server.forget_device_cache()
    answer = server.complete(turn)
    assert (answer, answer.cached_tokens) == (own_hit, 2 * CHUNK)


def test_prompt_log_probabilities_are_never_cut_short_by_a_hit(server, folder):
    prompt, _, _ = stored_prompt(server, folder, 2)
    server.forget_device_cache()
    assert server.complete(prompt, prompt_logprobs=0).cached_tokens == 0


def test_a_requests_options_decide_what_it_shares_and_a_bad_one_changes_no_answer(server, folder):
    prompt, before = random_prompt(next(seeds), 2 * CHUNK + 3), records(folder)

    def ask(params):
        server.forget_device_cache()
        return server.complete(prompt, kv_transfer_params=params)

    alice, bob = ({"lmcache.tag.user": name} for name in ("alice", "bob"))
    unsaved = [{"kvhal": {"save": False}}, {"lmcache.skip_save": True}, {"kvhal": [1]}]
    answers = [ask(params) for params in (*unsaved, alice, bob)]
    assert [(answer.cached_tokens, answer.tokens) for answer in answers] == [(0, answers[0].tokens)] * 5
    eventually(lambda: len(records(folder) - before) == 4, "two records for each tag")
    assert [ask(params).cached_tokens for params in (alice, bob, {})] == [2 * CHUNK, 2 * CHUNK, 0]


def test_nothing_stays_leased_when_idle(server):
    def idle():
        server.complete([5, 6, 7], max_tokens=1)
        return server.metric("vllm:kvhal_pool_leased_bytes") == 0

    eventually(idle, "the leases to end")
    assert server.metric("vllm:kvhal_pool_used_bytes") > 0


def test_after_a_reset_the_engine_sees_no_earlier_entry_and_the_store_keeps_them(server, folder):
    prompt, _, files = stored_prompt(server, folder, 2)
    server.forget_device_cache("?reset_external=true")
    assert server.complete(prompt).cached_tokens == 0
    assert all(file.exists() for file in files)
    server.forget_device_cache()
    assert server.complete(prompt).cached_tokens == 2 * CHUNK
