"""Finds a prompt's records on disk, and spoils them."""

import json
from dataclasses import dataclass
from pathlib import Path

from kvhal.format import record
from kvhal.format.keys import Prompt, chunk_hashes


@dataclass(frozen=True)
class Record:
    shard: str
    group: int
    chunk: int
    path: Path

    @property
    def payload(self):
        data = self.path.read_bytes()
        return data[record.HEADER_BYTES :][: _header(data)[0]]

    def forge(self, payload):
        """Replace the payload under a valid checksum, as a fault in the connector itself would."""
        data = bytearray(self.path.read_bytes())
        size, description = _header(data)
        assert len(payload) == size
        data[record.HEADER_BYTES : record.HEADER_BYTES + size] = payload
        record.seal(memoryview(data), bytes.fromhex(self.path.stem), size, description)
        self.path.write_bytes(data)

    def flip_a_bit(self):
        data = bytearray(self.path.read_bytes())
        data[record.HEADER_BYTES + 1] ^= 0x40
        self.path.write_bytes(data)


def records_of(folder, prompt, chunk_tokens):
    found = []
    for chunk, link in enumerate(chunk_hashes(Prompt(prompt), chunk_tokens)):
        for path in folder.rglob(f"*{link.hex()}.kv"):
            words = json.loads(_header(path.read_bytes())[1])
            found.append(Record(words["shard"], words["group"], chunk, path))
    return sorted(found, key=lambda one: (one.chunk, one.group, one.shard))


def _header(data):
    return int.from_bytes(data[32:40], "little"), bytes(data[92:][: int.from_bytes(data[88:92], "little")])
