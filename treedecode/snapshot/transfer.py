"""Runs a save or a load. Each rank does its disk work on other threads, so that it can go on serving."""

import threading
import time
from collections.abc import Callable, Generator
from typing import Any

from ..errors import BY_NAME, Error, SnapshotError

STALL_SECONDS = 600
YIELD_SECONDS = 5e-4
Tick = Callable[[], None]  # A task calls this whenever it makes progress.
Task = Callable[[Tick], Any]
# Every rank runs the same generator. It yields the rank's next task or None, and receives the results of all ranks.
Steps = Generator[Task | None, list[Any], Any]


class Cancelled(Exception):
    pass


class Worker(threading.Thread):
    def __init__(self, task: Task | None) -> None:
        super().__init__(daemon=True)
        self._task, self._last_tick = task, time.monotonic()
        self.cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self.result = self._task(self._tick) if self._task else None
        except Cancelled:
            pass
        except OSError as error:
            where = f" on {error.filename}" if error.filename else ""
            self.error = SnapshotError(f"the file system failed{where} ({error.strerror}); nothing has changed")
        except BaseException as error:
            self.error = error

    def _tick(self) -> None:
        if self.cancelled:
            raise Cancelled
        if time.monotonic() - self._last_tick > YIELD_SECONDS:
            time.sleep(0)  # This releases the GIL, for which the thread that serves clients would wait 5 ms.
            self._last_tick = time.monotonic()

    def ended(self, timeout: float) -> bool:
        """A worker that is stuck in the file system counts as ended. If it ever returns, it does nothing more."""
        self.join(timeout)
        if self.is_alive() and time.monotonic() - self._last_tick > STALL_SECONDS:
            self.cancelled, self.error = True, SnapshotError(f"the file system has not answered for {STALL_SECONDS} s")
            return True
        return not self.is_alive()


def run_on_threads(tasks: list[Task], threads: int, tick: Tick) -> None:
    """Returns or raises only when no task is running. Unlike a pool's threads, stuck workers let the process exit."""
    waiting = iter(tasks)

    def work(_: Tick) -> None:
        try:
            for task in waiting:
                task(tick)
        finally:
            list(waiting)  # After a failure no further task starts.

    workers: list[Worker] = []
    try:
        for _ in tasks[:threads]:
            workers.append(Worker(work))
    finally:  # The system may refuse a further thread.
        for worker in workers:
            worker.join()
    if error := next((worker.error for worker in workers if worker.error), None):
        raise error
    tick()  # A cancelled worker has no error.


class Transfer:
    def __init__(self, steps: Steps, gather: Callable[[Any], list[Any]]) -> None:
        self._steps, self._gather = steps, gather
        self._worker = Worker(next(steps))
        self.result: Any = None

    @property
    def busy_here(self) -> bool:
        return self._worker.is_alive()

    def advance(self, timeout: float) -> bool:
        """Returns whether the transfer is done. The call is collective, and one rank's error is raised on all."""
        worker = self._worker
        ended, error = worker.ended(timeout), worker.error
        if error and not isinstance(error, Error):
            raise error
        endings, problems = zip(*self._gather([ended, error and [type(error).__name__, str(error)]]), strict=True)
        problem = next(filter(None, problems), None)
        worker.cancelled |= bool(problem)
        if not all(endings):
            time.sleep(timeout if ended else 0)
            return False
        try:
            if problem:
                self._worker = Worker(self._steps.throw(BY_NAME[problem[0]](problem[1])))
            else:
                self._worker = Worker(self._steps.send(self._gather(worker.result)))
        except StopIteration as end:
            self.result = end.value
            return True
        return False

    def abandon(self) -> None:
        self._worker.cancelled = True
        self._worker.join(STALL_SECONDS)
        self._steps.close()
