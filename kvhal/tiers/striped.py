"""Several disk folders as one tier. A key has one folder, so a prompt is read from all of them at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

from kvhal.tiers.read_queue import ReadQueue
from kvhal.tiers.tier import Recency, Tier, Write

Asked = TypeVar("Asked")


class StripedTier(Tier):
    def __init__(self, stripes: Sequence[Tier]) -> None:
        self._stripes = stripes
        self.name, self.host_local = stripes[0].name, stripes[0].host_local
        self.write_batch_bytes = stripes[0].write_batch_bytes
        for stripe in stripes:
            stripe.on_removed = lambda key: self.on_removed(key) if self.on_removed else None

    def prepare(self) -> None:
        for stripe in self._stripes:
            stripe.prepare()

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._ask_each(keys, keys, lambda stripe, some: stripe.contains(some))

    def read(self, key: bytes, into: memoryview) -> int | None:
        return self._stripe(key).read(key, into)

    def write(self, key: bytes, record: memoryview, recency: Recency) -> bool:
        return self._stripe(key).write(key, record, recency)

    def write_many(self, writes: Sequence[Write]) -> list[bool]:
        return self._ask_each(
            [key for key, _, _ in writes], writes, lambda stripe, some: stripe.write_many(some)
        )

    def _queue_for(self, key: bytes, size_bytes: int) -> tuple[ReadQueue, bytes] | None:
        return self._stripe(key)._queue_for(key, size_bytes)

    def touch(self, uses: Sequence[tuple[bytes, Recency]]) -> list[bool]:
        return self._ask_each([key for key, _ in uses], uses, lambda stripe, some: stripe.touch(some))

    def delete(self, key: bytes) -> None:
        self._stripe(key).delete(key)

    def records(self) -> Iterator[tuple[bytes, int]]:
        """Not those that another list of folders left out of reach; `clear` and eviction do remove them."""
        for stripe in self._stripes:
            yield from (record for record in stripe.records() if self._stripe(record[0]) is stripe)

    def head(self, key: bytes, size_bytes: int) -> bytes | None:
        return self._stripe(key).head(key, size_bytes)

    def clear(self, spaces: Collection[bytes] | None) -> int:
        return sum(stripe.clear(spaces) for stripe in self._stripes)

    def blames_record(self, error: Exception) -> bool:
        return self._stripes[0].blames_record(error)

    def close(self) -> None:
        for stripe in self._stripes:
            stripe.close()

    def _stripe(self, key: bytes) -> Tier:
        """Not by the last byte, which chooses the bucket within a folder."""
        return self._stripes[int.from_bytes(key[-5:-1], "little") % len(self._stripes)]

    def _ask_each(
        self, keys: Sequence[bytes], items: Sequence[Asked], ask: Callable[[Tier, list[Asked]], list[bool]]
    ) -> list[bool]:
        owners = [self._stripe(key) for key in keys]
        shares: dict[Tier, list[Asked]] = {}
        for owner, item in zip(owners, items, strict=True):
            shares.setdefault(owner, []).append(item)
        answers = {stripe: iter(ask(stripe, share)) for stripe, share in shares.items()}
        return [next(answers[owner]) for owner in owners]
