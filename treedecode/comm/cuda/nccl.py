"""Large transfers through NCCL, which needs a GPU for each rank."""

import logging

from cupy.cuda import nccl

from ...errors import Unavailable
from ..topology import Topology

log = logging.getLogger(__name__)
DTYPES = {"uint8": 1, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
Span = tuple[int, int, int]  # This is a rank, an address and a number of bytes.


class Nccl:
    """Its kernels would wait without end for a rank that has failed, so the ranks must meet before each call."""

    def __init__(self, topology: Topology) -> None:
        identity = topology.gather(list(nccl.get_unique_id()) if topology.rank == 0 else None)[0]

        def connect() -> nccl.NcclCommunicator:
            try:
                return nccl.NcclCommunicator(topology.size, type(nccl.get_unique_id())(identity), topology.rank)
            except nccl.NcclError as error:
                raise Unavailable(f"NCCL cannot connect the ranks ({error})") from error

        self._communicator = topology.together(connect)

    def sum(self, stream: int, source: int, target: int, count: int, dtype: str) -> None:
        self._communicator.allReduce(source, target, count, DTYPES[dtype], nccl.NCCL_SUM, stream)

    def swap(self, stream: int, sends: list[Span], receives: list[Span]) -> None:
        nccl.groupStart()
        for call, spans in ((self._communicator.send, sends), (self._communicator.recv, receives)):
            for rank, address, size in spans:
                call(address, size, DTYPES["uint8"], rank, stream)
        nccl.groupEnd()

    def close(self) -> None:
        self._communicator.abort()  # Unlike `destroy`, this does not need the other ranks.


def connect_nccl(topology: Topology, gpu_sharers: int) -> Nccl | None:
    """Returns None, on every rank, where NCCL cannot be used."""
    if any(topology.gather(gpu_sharers > 1)):
        return None
    try:
        if not all(topology.gather(nccl.available)):
            raise Unavailable("CuPy cannot load NCCL")
        return Nccl(topology)
    except Unavailable as error:
        if topology.rank == 0:
            log.warning("%s, so a prefill's large transfers take a slower path", error)
        return None
