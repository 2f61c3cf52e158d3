"""Starts ranks as forks of a process that has already imported torch and transformers, which saves seconds each.

`python preloading.py SOCKET` is that process. `python preloading.py SOCKET ARGUMENTS...` stands in for
`python ARGUMENTS...`: it lends a fork its files, folder and variables, passes signals on, and ends as the fork does.
Such ranks are not children of their launcher, so a test of how a job starts or ends must not use this.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading

MODULES = ["numpy.random", "pytest", "torch", "treedecode.transformers", "transformers.models.auto.tokenization_auto"]


def stand_in(link, arguments):
    descriptors = [0, 1, 2, *([int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])]
    socket.send_fds(link, [json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode()], descriptors)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: link.send(bytes([number])))
    sys.exit(link.recv(1)[0])


def accept_in_a_fork(listener):
    """Returns only in the forks, each with its link to a stand-in."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for them.
    while True:
        link, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return link
        link.close()


def watch(rank, link):
    def pass_on_signals():
        with contextlib.suppress(ConnectionError, ProcessLookupError):
            while number := link.recv(1):
                os.kill(rank, number[0])
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank, signal.SIGKILL)  # The stand-in is gone.

    threading.Thread(target=pass_on_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1])
    with contextlib.suppress(ConnectionError):
        link.send(bytes([status if status >= 0 else 128 - status]))
    os._exit(0)


def run(arguments, cwd, environment, descriptors):
    for number, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment | ({"PMI_FD": str(descriptors[3])} if "PMI_FD" in environment else {}))
    sys.modules["numpy.random"].seed()  # Ranks that drew the same numbers would hide that they disagree.
    if "torch" in sys.modules:
        sys.modules["torch"].seed()
    is_module = arguments[0] == "-m"
    sys.argv = arguments[is_module:]
    sys.path[:1] = os.getcwd() if is_module else os.path.dirname(arguments[0]), *os.environ["PYTHONPATH"].split(":")
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def main(address, *arguments):
    endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if arguments:
        endpoint.connect(address)
        stand_in(endpoint, arguments)
    for name in MODULES:
        with contextlib.suppress(ModuleNotFoundError):  # The extras are optional.
            importlib.import_module(name)
    assert "mpi4py.MPI" not in sys.modules  # Each rank must start its own MPI.
    gc.freeze()
    endpoint.bind(address)
    endpoint.listen()
    print("ready", flush=True)
    with accept_in_a_fork(endpoint) as link:
        request, descriptors, _, _ = socket.recv_fds(link, 1 << 20, 4)
        if rank := os.fork():
            watch(rank, link)
    run(*json.loads(request), descriptors)


if __name__ == "__main__":
    main(*sys.argv[1:])
