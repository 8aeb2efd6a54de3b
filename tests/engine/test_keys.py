import dataclasses
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvhal import Media, Prompt
from kvhal.format import keys
from kvhal.format.keys import chunk_hashes
from tests.engine.rig import CHUNK, tokens_of

words = st.text(max_size=4)
media = st.builds(Media, st.integers(0, 40), st.integers(1, 9), words)
tokens = st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=40)
prompts = st.builds(Prompt, tokens, words, words, st.lists(media, max_size=3))
chunk_sizes, lookaheads = st.integers(1, 6), st.integers(0, 2)


@given(prompts, chunk_sizes, lookaheads, st.integers(0, 40))
def test_a_prefix_has_a_prefix_of_the_hashes_and_can_be_extended(prompt, chunk, lookahead, cut):
    whole = chunk_hashes(prompt, chunk, lookahead)
    part = chunk_hashes(dataclasses.replace(prompt, tokens=prompt.tokens[:cut]), chunk, lookahead)
    assert len(set(whole)) == len(whole) == max(len(prompt.tokens) - lookahead, 0) // chunk
    assert part == whole[: len(part)]
    assert chunk_hashes(prompt, chunk, lookahead, known=part) == whole


@given(prompts, chunk_sizes, lookaheads, st.integers(0, 39), st.booleans())
def test_a_change_alters_exactly_the_chunks_that_depend_on_it(prompt, chunk, lookahead, at, to_media):
    at %= len(prompt.tokens)
    if to_media:
        changed = dataclasses.replace(prompt, media=[Media(at, 1, "a new image"), *prompt.media])
    else:
        changed = dataclasses.replace(prompt, tokens=[t ^ (i == at) for i, t in enumerate(prompt.tokens)])
    pairs = zip(chunk_hashes(prompt, chunk, lookahead), chunk_hashes(changed, chunk, lookahead), strict=True)
    for index, (before, after) in enumerate(pairs):
        assert (before == after) == ((index + 1) * chunk + lookahead <= at)


@given(st.text('ab",\\'), st.integers(0, 5), st.integers(0, 5))
def test_salt_and_adapter_never_run_together(text, first, second):
    one, other = (chunk_hashes(Prompt([1], text[:cut], text[cut:]), 1) for cut in (first, second))
    assert (one == other) == (text[:first] == text[:second])


def test_keys_are_the_same_under_any_hash_seed():
    program = (
        "from kvhal import Media, Prompt; from kvhal.format.keys import chunk_hashes\n"
        "media = list({Media(1, 2, name) for name in 'abcdef'})\n"
        "print(chunk_hashes(Prompt(range(8), 'salt', 'adapter', media), 4)[-1].hex())"
    )
    here = chunk_hashes(Prompt(range(8), "salt", "adapter", [Media(1, 2, name) for name in "abcdef"]), 4)
    for seed in ("1", "2", "random"):
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        assert output.strip() == here[-1].hex()


@pytest.mark.parametrize(
    "build",
    [
        lambda: Media(-1, 1, "x"),
        lambda: Media(0, 0, "x"),
        lambda: Media(0.5, 1, "x"),
        lambda: Media(0, 1, b"x"),
        lambda: Prompt([], salt=None),
        lambda: Prompt([], adapter=b"x"),
        lambda: Prompt([], media=iter([Media(0, 1, "x")])),
        lambda: Prompt([], media=[(0, 1, "x")]),
    ],
)
def test_a_bad_prompt_is_refused(build):
    with pytest.raises(ValueError, match=r"give|needs"):
        build()


def test_a_hasher_gives_each_prompt_its_own_hashes_whatever_came_before():
    dice, hasher, tokens, media = random.Random(0), keys.Hasher(2), [], []
    for _ in range(3000):
        if (draw := dice.random()) < 0.2:
            tokens[:] = dice.choices([0, 1], k=dice.randrange(8))  # In place, as a caller may.
        elif draw < 0.3:
            media[:] = [keys.Media(dice.randrange(4), 1, "image")] * dice.randrange(2)
        given = dice.choice([tokens, tokens, tokens[: dice.randrange(8)], tuple(tokens)])
        prompt = keys.Prompt(given, *dice.choices(["", "other"], [9, 1], k=2), media)
        hashes = hasher.hashes(prompt)
        assert hashes == keys.chunk_hashes(prompt, 2)
        hashes.clear()


def test_a_prompt_that_is_looked_up_restored_and_stored_is_hashed_once(cpu, open_rig, monkeypatch):
    rig, tokens, hashed, chain = open_rig(cpu), tokens_of(1, 4), [], keys._chain
    rig.store(tokens[: 2 * CHUNK])
    monkeypatch.setattr(keys, "_chain", lambda *given: hashed.append(given) or chain(*given))
    assert rig.restore(tokens[: rig.shard.lookup(tokens)]).tokens == rig.store(tokens).tokens == 2 * CHUNK
    assert len(hashed) == 1
