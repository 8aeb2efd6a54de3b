import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvhal.format import record

KEY = bytes(range(record.KEY_BYTES))


def sealed(payload_bytes, description=b"{}"):
    slot = memoryview(bytearray(random.Random(0).randbytes(record.record_bytes(payload_bytes))))
    record.seal(slot, KEY, payload_bytes, description)
    return slot


def test_a_change_to_any_one_byte_is_detected():
    slot = sealed(1000)
    for at in range(len(slot)):
        slot[at] ^= 1 << at % 8
        with pytest.raises(record.CorruptRecordError):
            record.verify(slot, KEY, 1000)
        slot[at] ^= 1 << at % 8
    record.verify(slot, KEY, 1000)


@given(st.integers(1, 10_000), st.binary(max_size=record.LONGEST_DESCRIPTION_BYTES))
def test_sealing_keeps_the_payload_and_fits_only_its_key_and_size(payload_bytes, description):
    slot, payload = sealed(payload_bytes, description), slice(4096, 4096 + payload_bytes)
    assert slot[payload] == random.Random(0).randbytes(len(slot))[payload]
    record.verify(slot, KEY, payload_bytes)
    for wrong in [(slot, KEY[::-1], payload_bytes), (slot, KEY, payload_bytes + 1), (slot[:9], KEY, 1)]:
        with pytest.raises(record.CorruptRecordError):
            record.verify(*wrong)


def test_a_description_that_does_not_fit_is_refused():
    record.verify(sealed(1, bytes(record.LONGEST_DESCRIPTION_BYTES)), KEY, 1)
    with pytest.raises(ValueError, match="does not fit"):
        sealed(1, bytes(record.LONGEST_DESCRIPTION_BYTES + 1))
