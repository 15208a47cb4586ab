"""An in-memory link to an emulator, and a link wrapper that injects faults."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from hil_drivers.core.clock import MS
from hil_drivers.core.errors import InputError
from hil_drivers.links.base import Emulator, Link, LinkError, TimedChunk, compute_transmission_ns

SPLIT_DELAY_NS = 2 * MS


class SimulatedWire:
    """One direction of a cable. Writes are transmitted in order, and each arrives as one chunk."""

    def __init__(self, baud: int) -> None:
        self._baud = baud
        self._chunks: deque[TimedChunk] = deque()

    @property
    def next_arrival_ns(self) -> int | None:
        """The arrival time of the next chunk, or None if none is in transit."""
        return self._chunks[0][0] if self._chunks else None

    def write_bytes(self, now_ns: int, data: bytes) -> None:
        """Queue `data` for transmission at `now_ns`."""
        start_ns = max(now_ns, self._chunks[-1][0]) if self._chunks else now_ns
        self._chunks.append((start_ns + compute_transmission_ns(len(data), self._baud), data))

    def read_chunks(self, now_ns: int) -> list[TimedChunk]:
        """Remove and return the chunks that have arrived by `now_ns`."""
        arrived = []
        while self._chunks and self._chunks[0][0] <= now_ns:
            arrived.append(self._chunks.popleft())
        return arrived


class MemoryLink:
    """A link that runs `emulator` on the caller's clock, which may start at any value."""

    name = "the emulator"

    def __init__(self, emulator: Emulator, baud: int) -> None:
        self.emulator, self.baud = emulator, baud
        self._to_device, self._from_device = SimulatedWire(baud), SimulatedWire(baud)
        self._now_ns: int | None = None

    @property
    def next_arrival_ns(self) -> int | None:
        """The time of the next arrival at either end, or None if nothing is in transit."""
        arrivals_ns = self._to_device.next_arrival_ns, self._from_device.next_arrival_ns
        return min((at_ns for at_ns in arrivals_ns if at_ns is not None), default=None)

    def write(self, now_ns: int, data: bytes) -> None:
        self._to_device.write_bytes(self._run_until(now_ns), data)

    def read(self, now_ns: int) -> list[TimedChunk]:
        self._run_until(now_ns)
        return self._from_device.read_chunks(now_ns)

    def reset_emulator(self, now_ns: int) -> None:
        """Reset the emulator to its power-on state at `now_ns`."""
        self.emulator.reset_device(self._run_until(now_ns))

    def close(self) -> None:
        """Do nothing: bytes in transit still arrive, since `read` keeps running the emulator."""

    def _run_until(self, now_ns: int) -> int:
        """Run the emulator up to `now_ns`, and return its time, which never decreases."""
        if self._now_ns is None or now_ns > self._now_ns:
            for arrived_ns, data in self._to_device.read_chunks(now_ns):
                self._advance_emulator(arrived_ns)
                self.emulator.receive_bytes(arrived_ns, data)
            self._advance_emulator(now_ns)
            self._now_ns = now_ns
        return self._now_ns

    def _advance_emulator(self, now_ns: int) -> None:
        for written_ns, data in self.emulator.advance_to(now_ns):
            self._from_device.write_bytes(written_ns, data)


@dataclass(frozen=True)
class ByteFault:
    """A fault that corrupts, delays or drops bytes from `start_ns` to `end_ns`.

    `ByteFault("missing", start_ns, probability=1)` simulates a silently disconnected link.
    """

    kind: Literal["corrupt", "split", "missing"]
    start_ns: int
    end_ns: float = math.inf
    probability: float = 0.01  # that a given byte is affected
    direction: Literal["to_device", "from_device", "both"] = "both"


class _FaultInjector:
    """Applies `faults` to one direction. Bytes after a split are delayed, and keep their order."""

    def __init__(self, name: str, faults: Sequence[ByteFault], seed: int) -> None:
        self._faults = [fault for fault in faults if fault.direction in (name, "both")]
        self._random = Random(f"{name} {seed}")
        self._queue: deque[TimedChunk] = deque()

    def transmit_chunks(self, now_ns: int, chunks: Sequence[TimedChunk]) -> list[TimedChunk]:
        """Queue `chunks` with the faults applied, and return those that are due by `now_ns`."""
        for time_ns, data in chunks:
            for index, piece in enumerate(self._apply_faults(time_ns, data)):
                due_ns = time_ns + (SPLIT_DELAY_NS if index else 0)
                self._queue.append(
                    (max(due_ns, self._queue[-1][0]) if self._queue else due_ns, piece)
                )
        due = []
        while self._queue and self._queue[0][0] <= now_ns:
            due.append(self._queue.popleft())
        return [chunk for chunk in due if chunk[1]]

    def _apply_faults(self, time_ns: int, data: bytes) -> list[bytes]:
        pieces = [data]
        for fault in self._faults:
            if fault.start_ns <= time_ns < fault.end_ns:
                pieces = [part for piece in pieces for part in self._apply_fault(fault, piece)]
        return pieces

    def _apply_fault(self, fault: ByteFault, data: bytes) -> list[bytes]:
        pieces = [bytearray()]
        for byte in data:
            if self._random.random() >= fault.probability:
                pieces[-1].append(byte)
            elif fault.kind == "corrupt":
                pieces[-1].append(byte ^ self._random.randrange(1, 256))
            elif fault.kind == "split":
                pieces.append(bytearray([byte]))
        return list(map(bytes, pieces))


class FaultyLink:
    """A wrapper around `link` that injects `faults`, drawn from `seed`.

    From `unplug_ns` on it raises `LinkError`. It resets the device at each of `resets_ns`, which
    needs a `MemoryLink`.
    """

    def __init__(
        self,
        link: Link,
        faults: Sequence[ByteFault] = (),
        seed: int = 0,
        unplug_ns: float = math.inf,
        resets_ns: Sequence[int] = (),
    ) -> None:
        if resets_ns and not isinstance(link, MemoryLink):
            raise InputError(f"Scheduled resets need an in-memory emulator, got {link.name}.")
        self.name, self.baud = link.name, link.baud
        self._link, self._unplug_ns, self._resets_ns = link, unplug_ns, sorted(resets_ns)
        self._to_device = _FaultInjector("to_device", faults, seed)
        self._from_device = _FaultInjector("from_device", faults, seed)

    def write(self, now_ns: int, data: bytes) -> None:
        self._forward_chunks(now_ns, [(now_ns, data)])

    def read(self, now_ns: int) -> list[TimedChunk]:
        self._forward_chunks(now_ns, [])
        return self._from_device.transmit_chunks(now_ns, self._link.read(now_ns))

    def close(self) -> None:
        self._link.close()

    def _forward_chunks(self, now_ns: int, chunks: Sequence[TimedChunk]) -> None:
        while self._resets_ns and self._resets_ns[0] <= now_ns:
            assert isinstance(self._link, MemoryLink)
            self._link.reset_emulator(self._resets_ns.pop(0))
        if now_ns >= self._unplug_ns:
            raise LinkError(f"The link to {self.name} is lost: its cable is unplugged")
        for _, data in self._to_device.transmit_chunks(now_ns, chunks):
            self._link.write(now_ns, data)
