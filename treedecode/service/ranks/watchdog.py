"""Tells a frozen rank from a busy one. A thread on each rank sends heartbeats to the next rank in a ring."""

import threading
import time
from collections.abc import Callable

from mpi4py import MPI

from ...combine.topology import wait

START_SECONDS = 60  # While a rank loads libraries, its thread may not get to run.
BEAT, FAREWELL = b"\0", b"\1"


class Watchdog(threading.Thread):
    """`fail` is told which rank is silent, and ends the job. All ranks must create and close it together."""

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
        comm, heard = self._comm, bytearray(BEAT)
        watched, watcher = ((comm.rank + step) % comm.size for step in (-1, 1))
        receiving, sending = comm.Irecv(heard, watched), MPI.REQUEST_NULL
        silence, said = 0.0, BEAT
        while receiving or not (said == FAREWELL and sending.Test()):
            if said != FAREWELL and sending.Test():
                said = FAREWELL if self._closing.is_set() else BEAT
                sending = comm.Isend(said, watcher)
            # Silence is counted in naps, not by the clock, so that suspending the whole job is no failure.
            if self._closing.is_set():
                time.sleep(nap := 0.002)
            else:
                self._closing.wait(nap := self._interval)
            silence += nap
            while receiving and receiving.Test():
                silence = 0
                if heard != FAREWELL:
                    receiving = comm.Irecv(heard, watched)
            if silence > (limit := max(self._timeout, START_SECONDS if self.starting or said == FAREWELL else 0)):
                self._fail(f"rank {watched} has been silent for {limit:g} s (--rank-timeout): it is frozen or cut off")

    def close(self) -> None:
        self._closing.set()
        self.join()
        self._comm.Free()
