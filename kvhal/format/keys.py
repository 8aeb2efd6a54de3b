"""Hashes that name a prompt's chunks. docs/record-format.md specifies them, and tests pin them."""

import hashlib
import json
import reprlib
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from kvhal.format.record import VERSION

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), ensure_ascii=True)
_TOKENS_PER_UPDATE = 511  # For more, hashlib lets go of the GIL, which may take 5 ms to come back.


@dataclass(frozen=True)
class Media:
    """Input that token ids do not describe, such as an image, at positions `start` to `start + length`."""

    start: int
    length: int
    identity: str
    """A hash of its content."""

    def __post_init__(self) -> None:
        whole = isinstance(self.start, int) and isinstance(self.length, int)
        if not (whole and self.start >= 0 and self.length >= 1 and isinstance(self.identity, str)):
            raise ValueError(f"{self} needs a start from 0, a length from 1 and an identity that is text")


@dataclass(frozen=True)
class Prompt:
    """Everything about one request that determines its KV."""

    tokens: Sequence[int]
    salt: str = ""
    """Only prompts with the same salt share entries."""
    adapter: str = ""
    """The fingerprint of the adapter that the request runs under."""
    media: Sequence[Media] = ()

    def __post_init__(self) -> None:
        for name, value in (("salt", self.salt), ("adapter", self.adapter)):
            if not isinstance(value, str):
                raise ValueError(f"the {name} is a {type(value).__name__}; give text, or '' for none")
        # An iterator would be spent by the first look-up, and the store would then go without its media.
        if not (isinstance(self.media, Sequence) and all(isinstance(item, Media) for item in self.media)):
            raise ValueError(f"media is {reprlib.repr(self.media)}; give a list of Media")


def canonical(value: object) -> bytes:
    """One spelling for each JSON value, the same in every process and release."""
    return _ENCODER.encode(value).encode()


class Hasher:
    """Remembers the last prompt, which is usually looked up, restored and stored in turn. For any thread."""

    def __init__(self, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._last: tuple[object, list[int], list[bytes]] = (None, [], [])

    def hashes(self, prompt: Prompt, *, remember: bool = True) -> list[bytes]:
        """As `chunk_hashes`. Comparing tokens costs a fraction of hashing them."""
        if not isinstance(tokens := prompt.tokens, list):
            return chunk_hashes(prompt, self._chunk_tokens)
        context = (prompt.salt, prompt.adapter, list(prompt.media))
        last_context, last_tokens, last_hashes = self._last
        if context == last_context and _starts_with(last_tokens, tokens):
            return last_hashes[: len(tokens) // self._chunk_tokens]
        if not remember:
            return chunk_hashes(prompt, self._chunk_tokens)
        tokens = tokens.copy()  # The caller may change its own.
        hashes = chunk_hashes(replace(prompt, tokens=tokens, media=context[2]), self._chunk_tokens)
        self._last = context, tokens, hashes
        return hashes.copy()


def _starts_with(tokens: list[int], start: list[int]) -> bool:
    return len(start) <= len(tokens) and start == (
        tokens if len(start) == len(tokens) else tokens[: len(start)]
    )


def chunk_hashes(
    prompt: Prompt, chunk_tokens: int, lookahead_tokens: int = 0, known: Sequence[bytes] = ()
) -> list[bytes]:
    """One hash for each whole chunk. Each covers its chunk and everything before it.

    Where a position's KV depends on later tokens, as a draft model's may, each also covers that many tokens
    after its chunk. `known` are the hashes of a shorter form of the same prompt, which are not redone.
    """
    rest = prompt.tokens[len(known) * chunk_tokens :] if known else prompt.tokens
    tokens = array("I")
    try:
        tokens.fromlist(rest if isinstance(rest, list) else list(rest))  # Faster than the constructor.
    except (TypeError, OverflowError) as error:
        raise ValueError(f"tokens must be a flat list of whole numbers from 0 to 2^32 - 1: {error}") from None
    if sys.byteorder == "big":
        tokens.byteswap()
    media: dict[int, list[tuple[int, int, str]]] = {}
    for item in prompt.media:
        # The chain carries an item on from the first chunk that covers its start.
        chunk = max(item.start - lookahead_tokens, 0) // chunk_tokens
        media.setdefault(chunk, []).append((item.start, item.length, item.identity))
    root = canonical(["kvhal", VERSION, chunk_tokens, lookahead_tokens, prompt.salt, prompt.adapter])
    hashes, data, covered = list(known), memoryview(tokens), chunk_tokens + lookahead_tokens
    pieces = list(pairwise([*range(0, covered, _TOKENS_PER_UPDATE), covered]))
    link = hashes[-1] if hashes else hashlib.sha256(root).digest()
    for start in range(0, len(tokens) - covered + 1, chunk_tokens):
        state = hashlib.sha256(link)
        for first, last in pieces:
            state.update(data[start + first : start + last])
        if len(hashes) in media:
            state.update(canonical(sorted(media[len(hashes)])))
        hashes.append(link := state.digest())
    return hashes
