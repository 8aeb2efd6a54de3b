"""The look-up, against a model too simple to be wrong."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kvhal.engine.lookup import find_hit
from kvhal.format.space import KeySpace

seeded = st.randoms(use_true_random=True)


@settings(max_examples=400)
@given(seeded)
def test_a_hit_is_the_longest_from_which_every_group_can_resume(chance):
    chunk_tokens, chunks = 4, chance.randint(0, 50)
    hashes, start_token = (
        [bytes([chunk]) for chunk in range(chunks)],
        chance.choice([0, chance.randint(0, 60)]),
    )
    groups = []
    for number in range(chance.randint(1, 3)):
        window = chance.choice([None, None, 1, 4, 5, 11])
        weights = [chance.choice([0, 1, 30 if window else 3]), 40, 20]
        places = chance.choices([None, "memory", "disk"], weights, k=chunks)
        groups.append((KeySpace(bytes([number]), b"", chunk_tokens, 1, window, 1), places))

    def needed(end):
        return [
            (token // chunk_tokens, places[token // chunk_tokens])
            for space, places in groups
            for token in range(start_token, end * chunk_tokens)[-(space.window_tokens or 0) :]
        ]

    ends = [end for end in range(chunks + 1) if needed(end) and all(place for _, place in needed(end))]
    holders = [(space, lambda keys, at=places: [at[key[1]] for key in keys]) for space, places in groups]
    hit = find_hit(holders, hashes, start_token)
    assert hit.chunks == max(ends, default=0)
    assert hit.tiers == {chunk: place for chunk, place in needed(hit.chunks) if place == "disk"}
