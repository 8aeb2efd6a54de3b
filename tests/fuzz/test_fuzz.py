"""The fuzz targets without atheris: their seeds, a quick seeded run of each, and what fuzzing has found."""

import contextlib
import dataclasses
import random
from typing import get_args

import msgspec
import pytest

from kvhal.engine.transfer import Outcome
from kvhal.sidecar import protocol as p
from kvhal.store.interface import Batch
from tests.engine.conftest import one_torch_thread  # noqa: F401
from tests.engine.rig import RECORD_BYTES
from tests.fuzz.conversations import HELLO, PROMPT, WELCOME, Mutator, stream_of
from tests.fuzz.records import Records
from tests.fuzz.replies import Replies
from tests.fuzz.requests import Requests

CHUNKS = list(range(6))
SLOTS = [chunk * RECORD_BYTES for chunk in CHUNKS]


def fixture_of(kind):
    @pytest.fixture(scope="module")
    def target():
        with contextlib.ExitStack() as stack:
            yield kind(stack)

    return target


records, replies, requests = map(fixture_of, (Records, Replies, Requests))


def mutants(seeds, count):
    dice, mutate = random.Random(0), Mutator(seeds)
    for _ in range(count):
        data = dice.choice(seeds)
        for _ in range(dice.randint(1, 3)):
            data = mutate(data, 8192, dice.random())
        yield data


def test_the_record_seeds_reach_every_verdict(records):
    verdicts = {records.run(seed) for seed in records.seeds()}
    for words in ("verified", "bytes, not", "does not open like", "checksum is wrong", "another key"):
        assert any(words in verdict for verdict in verdicts), words


def test_damaged_records(records):
    dice = random.Random(0)
    assert len({records.run(dice.randbytes(dice.choice([5, 9, 17]))) for _ in range(300)}) > 3


def test_the_reply_seeds_make_each_call_succeed(replies):
    outcomes = [replies.run(seed) for seed in replies.seeds()]
    *tokens, namespaces, cleared = map(max, zip(*outcomes, strict=True))
    assert (tokens, namespaces) == ([len(PROMPT)] * 5, 1)
    assert cleared > 0


def test_damaged_replies(replies):
    assert len({replies.run(data) for data in mutants(replies.seeds(), 150)}) > 5


def granted(indexes, offsets):
    return [p.Granted(0, indexes, offsets, ["memory"] * len(offsets), []), p.Done(), p.Finished()]


def ran(*fields):
    return [p.Done(), p.Ran(msgspec.msgpack.encode(Outcome(*fields)))]


@pytest.mark.parametrize(
    "messages",
    [
        [p.Located([])] * 3,
        [p.Located(["memory"] * 100)],
        [p.Finished()],
        [p.Finished("missing", 100)],
        granted(CHUNKS, SLOTS[:1]),
        granted([0] * 6, SLOTS),
        granted([*CHUNKS[:5], 100], SLOTS),
        granted(list(range(100)), [0] * 100),
        granted(CHUNKS, [(1 << 40) + offset for offset in SLOTS]),
        [p.Done(), p.Ran(b"")],
        ran(None, "missing"),
        ran(100, "missing"),
        ran(None, None, dict.fromkeys(range(100), "memory")),
    ],
)
def test_a_reply_that_does_not_fit_its_request_is_a_miss(replies, messages):
    assert replies.run(stream_of([WELCOME, *messages]))[:5] == (0,) * 5


def test_the_replies_that_those_differ_from_are_hits(replies):
    assert replies.run(stream_of([WELCOME, *granted(CHUNKS, SLOTS)])).stored == len(PROMPT)
    whole = ran(None, None, dict.fromkeys(CHUNKS, "memory"))
    assert replies.run(stream_of([WELCOME, *whole]))[3:5] == (len(PROMPT),) * 2


@pytest.mark.parametrize(
    "risen",
    [
        {"restored_tokens." + "x" * 300: 1},
        {"stored_bytes": 1 << 64},
        {f"restored_tokens.{n}": 1 for n in range(300)},
    ],
)
def test_counters_that_a_reply_gave_rise_to_cannot_spoil_a_ping(risen):
    ping = p.Ping.of({"stored_tokens": 16, **risen})
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(ping), type=p.Request).figures["stored_tokens"] == 16


def test_the_request_seeds_draw_every_reply(requests):
    kinds = {type(reply) for seed in requests.seeds() for reply in requests.run(seed)}
    assert kinds >= set(get_args(p.Reply)) - {p.Working}


def test_the_request_seeds_move_records_in_server_mode(requests):
    heard = requests.heard
    replies = requests.run(stream_of([HELLO, *heard["share"], *heard["run store"], *heard["run restore"]]))
    outcomes = [msgspec.msgpack.decode(one.body, type=Outcome) for one in replies if isinstance(one, p.Ran)]
    assert [(outcome.failure, len(outcome.tiers)) for outcome in outcomes] == [(None, 6)] * 2


def test_no_client_can_make_a_survey_too_large_to_send(requests):
    huge = dataclasses.replace(requests.batch.spaces[0], chunk_tokens=1 << 48, block_bytes=1 << 48)
    redefining = [*requests.small_store(), p.Open(Batch([huge], [], []), writes=True), p.End()]
    for messages in ([p.Ping({"stored_bytes": (1 << 63) - 1})] * 3, redefining):
        replies = requests.run(stream_of([HELLO, *messages, p.Survey()]))
        assert p.Surveyed in map(type, replies)


def test_damaged_requests(requests):
    heard = [reply for data in mutants(requests.seeds(), 300) for reply in requests.run(data)]
    assert len({reply.reason for reply in heard if isinstance(reply, p.Refusal)}) > 10
