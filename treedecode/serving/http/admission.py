"""Limits how many requests are open and how large they are, and runs their slow parts in threads."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

MOST_BODY_BYTES = 64 << 20
MOST_OPEN_BYTES = 512 << 20
FEWEST_PLACES, PLACES_PER_SEQUENCE = 256, 4
LARGE_BYTES = 1 << 17
Result = TypeVar("Result")


class Admission:
    def __init__(self, max_num_seqs: int) -> None:
        self._places = max(FEWEST_PLACES, PLACES_PER_SEQUENCE * max_num_seqs)
        self._body_bytes: dict[int, int] = {}  # The key is the `id` of an open request.
        # Large requests have threads of their own, so that small ones never wait behind them.
        self._small_work, self._large_work = ThreadPoolExecutor(4), ThreadPoolExecutor(2)

    @contextlib.contextmanager
    def admitted(self, request: Request) -> Iterator[None]:
        _check_size(int(request.headers.get("content-length", 0)))
        if len(self._body_bytes) >= self._places:
            raise HTTPException(429, f"the server has {self._places} open requests, which is its limit; retry later")
        self._body_bytes[id(request)] = 0
        try:
            yield
        finally:
            del self._body_bytes[id(request)]

    async def read_body(self, request: Request) -> bytes:
        parts, size = [], 0
        async for part in request.stream():
            parts.append(part)
            self._body_bytes[id(request)] = size = size + len(part)
            _check_size(size)
            if size > LARGE_BYTES and sum(self._body_bytes.values()) > MOST_OPEN_BYTES:
                raise HTTPException(429, f"open requests may have {MOST_OPEN_BYTES >> 20} MiB together; retry later")
        return b"".join(parts)

    async def in_thread(self, size: int, work: Callable[[], Result]) -> Result:
        threads = self._large_work if size > LARGE_BYTES else self._small_work
        return await asyncio.get_running_loop().run_in_executor(threads, work)


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise HTTPException(413, f"a request's body may have at most {MOST_BODY_BYTES >> 20} MiB")
