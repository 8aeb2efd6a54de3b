"""The fuzz targets without atheris: their seeds, a quick seeded run of each, and what fuzzing has found."""

import contextlib
import random

import msgspec
import pytest

from kvhal.sidecar import protocol as p
from tests.engine.conftest import one_torch_thread  # noqa: F401
from tests.fuzz.conversations import POOL_BYTES, PROMPT, RUN, Mutator, stream_of
from tests.fuzz.records import Records
from tests.fuzz.replies import Replies
from tests.fuzz.requests import Requests

WELCOME = p.Welcome(RUN, POOL_BYTES)
PATIENCE = [p.Await()] * 200  # Those that a survey does not need are refused.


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
    assert (tokens, namespaces) == ([len(PROMPT)] * 3, 1)
    assert cleared > 0


def test_damaged_replies(replies):
    assert len({replies.run(data) for data in mutants(replies.seeds(), 150)}) > 5


@pytest.mark.parametrize(
    "messages",
    [
        [p.Located([])] * 3,
        [p.Located(["memory"] * 100)],
        [p.Offsets([None] * 6), p.Done(1), p.Done(1), p.Done(1), p.Done(1), p.Arrived(None, "")],
        [p.Offsets([0]), p.Done(-1)],
        [p.Offsets([0] * 100)],
        [p.Offsets([1 << 40] * 6)],
    ],
)
def test_a_reply_that_does_not_fit_its_request_is_a_miss(replies, messages):
    assert replies.run(stream_of([WELCOME, *messages]))[:3] == (0, 0, 0)


def test_the_request_seeds_draw_every_reply(requests):
    kinds = {type(reply) for seed in requests.seeds() for reply in requests.run(seed)}
    assert kinds >= {p.Welcome, p.Done, p.Located, p.Offsets, p.Arrived, p.Shared, p.Copied, p.Refusal}
    assert kinds >= {p.Surveyed, p.Cleared}


def test_no_client_can_make_a_survey_too_large_to_send(requests):
    begin, *storing = requests.heard["store"][1:]
    huge = msgspec.structs.replace(begin.spaces[0], chunk_tokens=1 << 48, block_bytes=1 << 48)
    redefining = [begin, *storing, p.Begin([huge], [], begin.stamp_ns), p.End()]
    for messages in ([p.Ping({"stored_bytes": (1 << 63) - 1})] * 3, redefining):
        replies = requests.run(stream_of([p.Hello(p.VERSION, "engine"), *messages, p.Survey(), *PATIENCE]))
        assert p.Surveyed in map(type, replies)


def test_damaged_requests(requests):
    heard = [reply for data in mutants(requests.seeds(), 300) for reply in requests.run(data)]
    assert len({reply.reason for reply in heard if isinstance(reply, p.Refusal)}) > 10
