"""The allocator, the pool and the look-up, each against a model too simple to be wrong."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kvhal.engine.allocator import Allocator
from kvhal.engine.lookup import find_hit
from kvhal.engine.pool import Pool
from kvhal.format.space import KeySpace
from kvhal.tiers.tier import Recency

SIZE = 24
seeded = st.randoms(use_true_random=True)


@given(seeded)
def test_the_allocator_takes_the_best_fitting_hole_and_joins_neighbours(chance):
    allocator, cells, taken = Allocator(SIZE), ["."] * SIZE, []
    for _ in range(100):
        if taken and chance.random() < 0.45:
            start, size = taken.pop(chance.randrange(len(taken)))
            allocator.give_back(start, size)
            cells[start : start + size] = "." * size
            continue
        size, picture = chance.randint(1, 9), "".join(cells)
        fitting = [len(hole) for hole in picture.split("#") if len(hole) >= size]
        if (start := allocator.take(size)) is None:
            assert not fitting
            continue
        assert f"#{picture}#"[start:].startswith(f"#{'.' * min(fitting)}#")
        cells[start : start + size] = "#" * size
        taken.append((start, size))
    for start, size in taken:
        allocator.give_back(start, size)
    assert allocator.take(SIZE) == 0


@given(seeded, st.sampled_from([[4], [2, 3, 7]]))
def test_the_pool_evicts_the_lowest_rank_that_is_not_leased(chance, sizes):
    pool, leases, ranks, ready = Pool(SIZE), [], {}, {}
    size_of = {bytes([name]): chance.choice(sizes) for name in range(12)}

    def idle():
        return set(ready) - {entry.key for entry in leases if entry.source}

    def on_change(key, held):
        if held:
            ready[key] = next(entry for entry in leases if entry.key == key and entry.source)
        else:
            assert key in idle()
            assert ranks[key] == min(ranks[other] for other in idle())
            del ready[key]

    pool.on_change = on_change
    for _ in range(200):
        key, recency = chance.choice(list(size_of)), Recency(chance.randrange(1000), 0)
        known = {entry.key for entry in leases if not entry.failure} | set(ready)
        action = chance.choice(["reserve", "reserve", "fill", "fill", "fail", "release", "release", "touch"])
        if action == "reserve":
            if (reserved := pool.reserve(key, size_of[key], recency, spare_own=False)) != "busy":
                assert reserved[1] == (key not in known)
                ranks[key] = max(recency.rank, ranks[key]) if key in known else recency.rank
                leases.append(reserved[0])
            else:  # Only leases stand in the way: by their total, or by where they lie.
                no_room = pool.leased_bytes + size_of[key] > SIZE
                assert no_room or (len(sizes) > 1 and not idle())
        elif action == "touch":
            pool.touch([(key, recency)])
            ranks[key] = max(recency.rank, ranks.get(key, 0))
            if entry := pool.lease(key):
                leases.append(entry)
        elif leases and action == "release":
            pool.release(leases.pop(chance.randrange(len(leases))))
        elif leases:
            pool.settle(chance.choice(leases), **{"source" if action == "fill" else "failure": "x"})
        living = {*leases, *(ready[key] for key in idle())}
        assert all(entry.offset == ready[entry.key].offset for entry in leases if entry.source)
        cells = [at for entry in living for at in range(entry.offset, entry.offset + entry.size_bytes)]
        assert len(cells) == len(set(cells) & set(range(SIZE))) == pool.used_bytes
        assert pool.leased_bytes == sum(entry.size_bytes for entry in set(leases))
        assert pool.holds(size_of) == [key in ready for key in size_of]
    while leases:
        pool.release(leases.pop())
    assert pool.reserve(b"whole", SIZE, Recency(0, 0), spare_own=False)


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
