"""Rank 0 runs `python -m treedecode.serving.http LINK_FD LISTENER_FD`, with two sockets that this process inherits."""

import os
import select
import signal
import socket
import sys
import threading
import time

ORPHAN_SECONDS = 1.5


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # Launchers signal the whole group, and the ranks decide when to end.
    os.environ.update(CUDA_VISIBLE_DEVICES="", TOKENIZERS_PARALLELISM="false")
    link, listener = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    threading.Thread(target=_exit_when_orphaned, args=(link,), daemon=True).start()
    from .server import run  # This takes seconds, so the signals and the watch come first.

    status = run(link, listener)
    sys.stderr.flush()
    os._exit(status)  # An ordinary exit would wait for threads that are still tokenizing.


def _exit_when_orphaned(link: socket.socket) -> None:
    """This also works while the main thread imports or loads."""
    watch = select.poll()
    watch.register(link, select.POLLHUP)
    watch.poll()
    time.sleep(ORPHAN_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    main()
