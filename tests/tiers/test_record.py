import random
import sys
import threading
import time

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


@pytest.mark.parametrize("step", ["seal", "verify"])
def test_other_threads_run_during_a_checksum(step):
    """With so long a switch interval, this thread runs only when the other lets go of the GIL."""
    size_bytes, inside, interval = 32 << 20, [], sys.getswitchinterval()
    slot = memoryview(bytearray(record.record_bytes(size_bytes)))
    record.seal(slot, KEY, size_bytes, b"")

    def work():
        inside.append(True)
        for _ in range(20):
            getattr(record, step)(slot, KEY, size_bytes, *[b""] * (step == "seal"))
        inside.clear()

    sys.setswitchinterval(100)
    try:
        (thread := threading.Thread(target=work)).start()
        while thread.is_alive() and not inside:
            time.sleep(0.001)
        assert inside
    finally:
        sys.setswitchinterval(interval)
        thread.join()
