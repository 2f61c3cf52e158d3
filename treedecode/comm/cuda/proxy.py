"""Lets a CUDA graph merge between nodes with any MPI. A kernel asks the host for the merge, and waits for it."""

import os
from collections.abc import Callable

import cupy
import cupyx
import numpy as np

from ...kernels.cuda.combine import MergeOnHost
from ...kernels.cuda.launch import beside_capture

ASKED, JOB, ANSWERED = 0, 1, 32  # These are the words of `Mailslot` in host_merge.cu.
POLLS_BETWEEN_LOOKS = 200  # Asking CUDA whether the graph has ended takes as long as so many polls.


class HostProxy:
    def __init__(self, fault_addresses: tuple[int, int], timeout: float) -> None:
        self._fault_addresses, self._timeout = fault_addresses, timeout
        self.jobs: list[Callable[[], None]] = []  # Each captured merge has one.
        self._kernel: MergeOnHost | None = None

    def capture(
        self, stream: int, job: Callable[[], None], states: int, rows: int, width: int, output: tuple[int, ...]
    ) -> None:
        """Each replay has the host do `job`, and then finishes the rows that it has left at `states`."""
        if not self._kernel:
            with beside_capture():
                self._mailslot, self._done = cupyx.zeros_pinned(64, np.uint32), cupy.cuda.Event(disable_timing=True)
            self._kernel = MergeOnHost(self._mailslot.ctypes.data, *self._fault_addresses, self._timeout)
        self._kernel(stream, len(self.jobs), states, rows, width, output)
        self.jobs.append(job)

    def serve(self, stream: int) -> None:
        """Does the jobs that the stream's work asks for, until that work has ended."""
        words = self._mailslot.data
        cupy.cuda.runtime.eventRecord(self._done.ptr, stream)
        while not self._done.done:
            for _ in range(POLLS_BETWEEN_LOOKS):
                if (asked := words[ASKED]) != words[ANSWERED]:
                    self.jobs[words[JOB]]()
                    words[ANSWERED] = asked
            os.sched_yield()

    def close(self) -> None:
        self.jobs.clear()
