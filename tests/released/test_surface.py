import pytest

from tests.released import api, commands, sidecar
from tests.released.snapshots import assert_kept, broken


@pytest.mark.parametrize("part", [api, commands, sidecar], ids=lambda part: part.__name__.split(".")[-1])
def test_nothing_that_was_released_is_lost(part, tmp_path):
    assert_kept(part.__name__.split(".")[-1], part.facts(tmp_path))


@pytest.mark.parametrize(
    ("today", "compatible"),
    [
        (lambda a, b=1: None, True),
        (lambda a=0, b=1, c=2, *, d=3: None, True),
        (lambda a: None, False),
        (lambda a, b: None, False),
        (lambda a, b=2: None, False),
        (lambda a, c=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, c=0, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_a_signature_may_only_grow(today, compatible):
    released = api.signature_facts("f", lambda a, b=1: None)
    assert (broken(released, api.signature_facts("f", today)) == []) == compatible


def test_a_hook_may_not_grow():
    released, today = (api.signature_facts("f", f, hook=True) for f in (lambda: None, lambda a=1: None))
    assert broken(released, today) == ["new f: requires overrides to take a"]
