"""A read or a write over one connection to the sidecar, and the leases that it brings."""

from collections.abc import Callable

from kvhal.sidecar import protocol as p
from kvhal.sidecar.connection import Connection
from kvhal.sidecar.wire import ProtocolError
from kvhal.store.interface import Batch, Failure, Lease, Leases, StoreError


def failure_of(error: OSError) -> Failure:
    return "timeout" if isinstance(error, TimeoutError) else "tier_error"


class Exchange:
    """It keeps its connection open, even after a failure, until its generator and its leases have all ended.

    Then it calls `on_end`, with the error if there was one.
    """

    def __init__(
        self, connection: Connection, mapping: object, on_end: Callable[[OSError | None], object]
    ) -> None:
        self.mapping = mapping
        self._connection, self._on_end = connection, on_end
        self._error: OSError | None = None
        self._users = 1

    def leases(self, batch: Batch, writes: bool, hurry: Callable[[], bool]) -> Leases:
        unseen = set(range(len(batch.records)))
        try:
            request: p.Message = p.Open(batch, writes, hurry())
            while isinstance(reply := self._ask(request), p.Granted):
                named = [*reply.indexes, *reply.written_by_others]
                whole = len(reply.indexes) == len(reply.offsets) == len(reply.tiers)
                if not (whole and len(unseen.intersection(named)) == len(named)):
                    break
                unseen.difference_update(named)
                self._users += bool(reply.indexes)
                yield RemoteLease(self, reply)
                request = p.Next(hurry())
            if not isinstance(reply, p.Finished) or reply.index > len(batch.records):
                self._error = self._error or ProtocolError(f"an unexpected reply, {str(reply)[:200]}")
                raise StoreError(failure_of(self._error), min(unseen, default=len(batch.records)))
            if reply.failure is not None:
                raise StoreError(reply.failure, reply.index)
        finally:
            self._leave()

    def end_lease(self, number: int, *, commit: bool) -> bool:
        """The sidecar closes a connection before it frees a slot, so a successful send proves the lease."""
        try:
            if commit:
                return self._ask(p.Commit(number)) == p.Done(True)
            self._use(self._connection.send, p.Release(number))
            return self._error is None
        finally:
            self._leave()

    def _ask(self, request: p.Message) -> object:
        return self._use(self._connection.ask_in_transfer, request)

    def _use(self, method: Callable[..., object], *arguments: object) -> object:
        """Calls a method of the connection. After the first error, it only returns None."""
        try:
            return None if self._error else method(*arguments)
        except OSError as error:
            self._error = error
            return None

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._use(self._connection.send, p.End())
            self._on_end(self._error)


class RemoteLease(Lease):
    def __init__(self, exchange: Exchange, granted: p.Granted) -> None:
        super().__init__()
        self.indexes, self.offsets, self.tiers = granted.indexes, granted.offsets, granted.tiers
        self.written_by_others, self.mapping = granted.written_by_others, exchange.mapping
        self._exchange, self._number = exchange, granted.number

    def release(self) -> bool:
        return not self.indexes or self._exchange.end_lease(self._number, commit=False)

    def commit(self) -> bool:
        return not self.indexes or self._exchange.end_lease(self._number, commit=True)
