"""The threads on which a load reads its layers."""

import errno
import threading
import time

import pytest

from treedecode import SnapshotError
from treedecode.snapshot.transfer import Cancelled, run_on_threads


def test_a_failure_waits_for_running_tasks_and_starts_no_others():
    """The caller frees the blocks next, so no task may still be writing to them."""
    both_run, failing, ended = threading.Barrier(2, timeout=30), [], []

    def fail(tick):
        failing.append(threading.current_thread())
        both_run.wait()
        raise OSError(errno.EIO, "Input/output error", "part")

    def outlast_it(tick):
        both_run.wait()
        failing[0].join()
        time.sleep(0.05)
        ended.append("running")

    with pytest.raises(SnapshotError, match="failed on part"):
        run_on_threads([fail, outlast_it, lambda tick: ended.append("later")], 2, lambda: None)
    assert ended == ["running"]


def test_a_cancelled_load_does_not_look_complete():
    def tick():
        raise Cancelled

    with pytest.raises(Cancelled):
        run_on_threads([lambda tick: tick()] * 3, 2, tick)
