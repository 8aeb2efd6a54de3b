"""The sidecar's side of one connection: a reply for each request, and the end of all it held when it ends."""

import secrets
import threading
from dataclasses import dataclass, field

import msgspec

from kvhal.config import Settings
from kvhal.engine.mover import LocalMover, Placed
from kvhal.engine.pool import Entry, Pool
from kvhal.engine.storage import Storage
from kvhal.engine.visit import LocalVisit
from kvhal.format.space import KeySpace, Move
from kvhal.hal import Device, Direction, HalError, Stream
from kvhal.sidecar import protocol as p
from kvhal.sidecar.control import Await, Clear, EngineState, Survey, Surveyed, Working
from kvhal.sidecar.shares import Opened, Opener
from kvhal.sidecar.sidecar_upkeep import SidecarUpkeep
from kvhal.sidecar.upkeep import Job
from kvhal.sidecar.wire import ProtocolError

_MOST_SHARES = 64
_MOST_COUNTERS = 512
_LARGEST_COUNT = 1 << 62  # A sum that no message could carry would end every survey.


@dataclass
class Engine:
    name: str
    shares: list[str] = field(default_factory=list)


@dataclass
class Common:
    """What all of a sidecar's connections use."""

    settings: Settings
    storage: Storage
    opener: Opener
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    engines: dict[int, Engine] = field(default_factory=dict)
    shares: dict[str, Opened] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.upkeep = SidecarUpkeep(self.settings, self.storage)

    def engine_states(self) -> list[EngineState]:
        return [EngineState(engine.name, bool(engine.shares)) for engine in list(self.engines.values())]


class Session:
    def __init__(self, common: Common) -> None:
        self._common = common
        self._greeted = False
        self._engine: Engine | None = None
        self._visit: LocalVisit | None = None
        self._spaces: list[KeySpace] = []
        self._streams: dict[tuple[Device, bool], Stream] = {}
        """By device, and by whether it is for restores."""
        self._job: Job | None = None

    def answer(self, request: p.Message) -> p.Message | None:
        """Raises `ProtocolError` for a request that is out of turn, or names what is not its own."""
        if isinstance(request, p.Hello) == self._greeted:
            raise ProtocolError("a connection opens with one Hello")
        try:
            return (
                self._answer(request) if self._visit is None else self._answer_in_visit(request, self._visit)
            )
        except (KeyError, ValueError) as error:
            raise ProtocolError(f"{type(request).__name__} is not valid here: {error}") from None

    def close(self) -> None:
        if self._visit is not None and (slots := self._visit.abandon()):
            timer = threading.Timer(p.DEAD_WRITER_S, _release, (self._common.storage.pool, slots))
            timer.daemon = True
            timer.start()
        if self._job is not None:
            self._job.abandon()
        for stream in self._streams.values():
            stream.close()
        if self._engine is not None:
            del self._common.engines[id(self)]
            for name in self._engine.shares:
                del self._common.shares[name]

    def _answer(self, request: p.Message) -> p.Message | None:
        common = self._common
        match request:
            case p.Hello(version=p.VERSION):
                self._greeted = True
                if request.engine is not None:
                    self._engine = common.engines[id(self)] = Engine(request.engine)
                return p.Welcome(common.run, common.storage.pool.size_bytes)
            case p.Hello():
                raise ProtocolError(
                    f"the client speaks version {request.version} and the sidecar {p.VERSION}; install the "
                    "same release of kvhal for both"
                )
            case p.Ping() if self._engine is not None:
                known = common.storage.stats.snapshot()
                for name, rise in request.figures.items():
                    if name in known or len(known) < _MOST_COUNTERS:
                        common.storage.stats.add(name, max(0, min(rise, _LARGEST_COUNT - known[name])))
                return p.Done()
            case p.Share() if self._engine is not None and len(self._engine.shares) < _MOST_SHARES:
                return self._share(request, self._engine)
            case p.Locate():
                tiers = common.storage.locate(request.keys, self._capped(request.wait_s))
                common.upkeep.note_look_up(request.keys, tiers)
                return p.Located(tiers)
            case Survey() | Clear() if self._job is None:
                self._job = Job(common.upkeep, request)
                return self._poll(self._job)
            case Await() if self._job is not None:
                return self._poll(self._job)
            case p.Flush():
                return p.Done(int(common.storage.flush(common.settings.timeout)))
            case p.Begin() if len(request.spaces) * len(request.hashes) <= p.MOST_RECORDS:
                self._spaces = [KeySpace(*msgspec.structs.astuple(fields)) for fields in request.spaces]
                room = common.storage.pool.size_bytes
                common.upkeep.note_spaces([space for space in self._spaces if space.record_bytes <= room])
                self._visit = LocalVisit(common.storage, self._spaces, request.hashes, request.stamp_ns)
                return None
        raise ProtocolError(f"{type(request).__name__} is out of turn, or over a limit")

    def _answer_in_visit(self, request: p.Message, visit: LocalVisit) -> p.Message | None:
        match request:
            case p.Lease():
                return p.Offsets(visit.lease(request.places))
            case p.Reserve():
                return p.Offsets(
                    *visit.reserve(request.places, request.most_bytes, self._capped(request.wait_s))
                )
            case p.Fetch():
                return p.Done(int(visit.fetch(request.place, self._capped(request.wait_s))))
            case p.AwaitFetch():
                return p.Arrived(*visit.await_fetch(request.place, self._capped(request.wait_s)))
            case p.Publish():
                return p.Done(visit.publish(request.places, request.wait_s and self._capped(request.wait_s)))
            case p.Copy():
                return self._copy(request, visit)
            case p.Release():
                visit.release(request.places)
            case p.End():
                visit.close()
                self._visit = None
            case _:
                raise ProtocolError(f"{type(request).__name__} is not allowed during a visit")
        return None

    def _poll(self, job: Job) -> p.Message:
        if not isinstance(reply := job.poll(), Working):
            self._job = None
        if isinstance(reply, Surveyed):
            reply.engines = self._common.engine_states()
        return reply

    def _capped(self, wait_s: float) -> float:
        return min(wait_s, self._common.settings.timeout)

    def _share(self, request: p.Share, engine: Engine) -> p.Message:
        try:
            opened = self._common.opener.open(request)
        except (HalError, ValueError) as error:
            return p.Failed(str(error))
        engine.shares.append(name := secrets.token_hex(16))
        self._common.shares[name] = opened
        return p.Shared(name)

    def _copy(self, request: p.Copy, visit: LocalVisit) -> p.Message:
        if (opened := self._common.shares.get(request.share)) is None:
            return p.Failed("the engine's memory is no longer shared")
        group, filling = request.group, not request.to_device
        offsets = [visit.offset_to_copy((group, chunk), filling=filling) for chunk in request.chunks]
        space, blocks = self._spaces[group], self._spaces[group].record_blocks
        fits = group < len(opened.tables) and opened.tables[group].block_bytes == space.block_bytes
        if not fits or len(request.block_ids) != blocks * len(offsets):
            raise ValueError("the blocks do not fill the records")
        records = [
            Placed(Move(group, chunk, request.block_ids[at * blocks : (at + 1) * blocks]), offset)
            for at, (chunk, offset) in enumerate(zip(request.chunks, offsets, strict=True))
        ]
        device = opened.copier.device
        try:
            # On the host and with a deadline: a stream could wait for ever on the event of a dead process.
            device.open_event(request.after).wait(self._capped(request.wait_s))
            if (stream := self._streams.get(use := (device, request.to_device))) is None:
                stream = self._streams[use] = device.create_stream(high_priority=request.to_device)
            mover = LocalMover(
                opened.tables, opened.host, opened.copier, stream, None, self._common.settings.timeout
            )
            return p.Copied(
                mover.copy(Direction.TO_HOST if filling else Direction.TO_DEVICE, records).finish()
            )
        except HalError as error:
            return p.Failed(str(error))


def _release(pool: Pool, slots: list[Entry]) -> None:
    for slot in slots:
        pool.release(slot)
