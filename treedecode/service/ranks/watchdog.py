"""Tells a frozen rank from a busy one. A thread on each rank sends heartbeats to the next rank in a ring."""

import threading
import time
from collections.abc import Callable

from mpi4py import MPI

from ...comm.topology import wait

START_SECONDS = 60  # While a rank loads libraries, its heartbeat thread may not get to run.
HEARTBEAT, GOODBYE = b"\0", b"\1"


class Watchdog(threading.Thread):
    """Calls `fail` with a message if the previous rank falls silent. All ranks must create and close it together."""

    def __init__(self, comm: MPI.Intracomm, timeout: float, fail: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._comm, request = comm.Idup()
        wait([request], max(timeout, START_SECONDS))
        self._timeout, self._fail, self._closing = timeout, fail, threading.Event()
        self._interval = min(timeout / 8, 1)
        self.starting = True
        self.start()

    def run(self) -> None:
        try:
            self._watch()
        except MPI.Exception as error:
            self._fail(f"a neighbouring rank cannot be reached: {error}")

    def _watch(self) -> None:
        comm, received = self._comm, bytearray(HEARTBEAT)
        before, after = ((comm.rank + step) % comm.size for step in (-1, 1))
        receiving, sending = comm.Irecv(received, before), MPI.REQUEST_NULL
        silence, sent = 0.0, HEARTBEAT
        while receiving or not (sent == GOODBYE and sending.Test()):
            if sent != GOODBYE and sending.Test():
                sent = GOODBYE if self._closing.is_set() else HEARTBEAT
                sending = comm.Isend(sent, after)
            # Summing the pauses instead of reading the clock avoids a false alarm after the whole job was suspended.
            if self._closing.is_set():
                time.sleep(pause := 0.002)
            else:
                self._closing.wait(pause := self._interval)
            silence += pause
            while receiving and receiving.Test():
                silence = 0
                if received != GOODBYE:
                    receiving = comm.Irecv(received, before)
            if silence > (limit := max(self._timeout, START_SECONDS if self.starting or sent == GOODBYE else 0)):
                self._fail(f"rank {before} has been silent for {limit:g} s (--rank-timeout): it is frozen or cut off")

    def close(self) -> None:
        self._closing.set()
        self.join()
        self._comm.Free()
