"""Runs `treedecode` in processes that are forked from one that has already imported torch, which saves seconds each."""

import contextlib
import multiprocessing
import os
import tempfile

from support import CHILD_SECONDS

from treedecode.cli.main import app

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "treedecode.cli.main", "treedecode.cli.generate_job"])


def _main(arguments, cwd, environment, log, prepare):
    os.chdir(cwd)
    os.environ.clear()  # This drops what Open MPI has set from C in the tests' process, with which MPI would not start.
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    if prepare:
        prepare()
    app(arguments)


@contextlib.contextmanager
def forked(*arguments, cwd, prepare=None):
    """Yields the process, and a function that returns what it has printed. `prepare` runs in the process first."""
    with tempfile.NamedTemporaryFile("r") as log:

        def printed():
            log.seek(0)
            return log.read()

        process = FORKS.Process(
            target=_main, args=(list(map(str, arguments)), cwd, dict(os.environ), log.name, prepare)
        )
        process.start()
        try:
            yield process, printed
        finally:
            process.kill()
            process.join()


def forked_command(*arguments, cwd, succeeds=True):
    """Returns what the command printed."""
    with forked(*arguments, cwd=cwd) as (process, printed):
        process.join(CHILD_SECONDS)
        assert process.exitcode == (0 if succeeds else 1), printed()
        return printed()
