"""Carries the ranks' reports to the scheduler, for releases whose own step messages cannot.

Each rank listens on a private socket, and answers each `Ask` with one `Answer`.
"""

import contextlib
import hashlib
import logging
import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from kvhal.connectors.vllm.messages import HoldOrders, RankReport, Reports
from kvhal.errors import SetupError
from kvhal.forks import close_in_children
from kvhal.sidecar.protocol import Message
from kvhal.sidecar.wire import Wire, is_own_user
from kvhal.workers import start_thread

log = logging.getLogger(__name__)


class Ask(Message):
    holds: HoldOrders
    wait_s: float
    """How long the answer may wait for a hold to be read."""


class Answer(Message):
    report: RankReport | None


def _address(config: Any, rank: int) -> str:
    name = f"{config.instance_id} {config.parallel_config.data_parallel_index} {rank}"
    return "\0kvhal-rank-" + hashlib.sha256(name.encode()).hexdigest()


class RankEnd:
    """Answers the scheduler on a thread of its own, until that hangs up."""

    def __init__(self, config: Any, answer: Callable[[Ask], RankReport | None]) -> None:
        self._answer = answer
        self._listener = close_in_children(socket.socket(socket.AF_UNIX))
        self._listener.bind(_address(config, config.parallel_config.rank))
        self._listener.listen()
        start_thread("kvhal-channel", self._serve)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        with contextlib.suppress(OSError), self._listener:
            while not is_own_user(connection := self._listener.accept()[0]):
                connection.close()
            with close_in_children(connection):
                wire = Wire(connection, msgspec.msgpack.Decoder(Ask))
                while True:
                    wire.send(Answer(self._answer(wire.receive(None))), None)


class SchedulerEnd:
    def __init__(self, config: Any) -> None:
        """vLLM builds its scheduler after its workers, so they are listening."""
        self._wires: list[Wire] = []
        decoder = msgspec.msgpack.Decoder(Answer, dec_hook=lambda _, counts: Counter(counts))
        for rank in range(config.parallel_config.world_size):
            self._wires.append(Wire(end := close_in_children(socket.socket(socket.AF_UNIX)), decoder))
            if end.connect_ex(_address(config, rank)) or not is_own_user(end):
                self.close()
                raise SetupError(
                    f"rank {rank} cannot be reached from the scheduler. Before vLLM 0.18, kvhal needs all of "
                    "an engine's processes on one host, in one network namespace; use vLLM 0.18 or later"
                )

    @property
    def connected(self) -> bool:
        return bool(self._wires)

    def ask(self, holds: HoldOrders, wait_s: float = 0) -> Reports:
        try:
            for wire in self._wires:
                wire.send(Ask(holds, wait_s), None)
            answers = [wire.receive(None) for wire in self._wires]
        except OSError as error:
            log.error("A rank no longer answers kvhal (%s), so later requests bypass the cache", error)
            self.close()
            return Reports([])
        return Reports([answer.report for answer in answers if answer.report is not None])

    def close(self) -> None:
        while self._wires:
            self._wires.pop().socket.close()
