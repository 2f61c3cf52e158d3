"""When the ranks end or the tokenizer is missing, everyone who waits is told."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from mock_ranks import HELLO, KEY, NAME, TOKENIZER, MockRanks, front_process, new_setup

# isort: split
import openai

from treedecode.serving.http import server
from treedecode.serving.link import Link
from treedecode.serving.text.model import ServedModel
from treedecode.transformers.batching.messages import Failed, Generate


def assert_all_are_told(ranks, end, why):
    """Returns when the ranks ended."""
    create = ranks.client.chat.completions.create
    with ThreadPoolExecutor(1) as pool, socket.create_connection(("127.0.0.1", ranks.port), 10) as uploading:
        head = f"POST /tokenize HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n"
        uploading.sendall(head.encode())
        stream, whole = create(model=NAME, messages=HELLO, stream=True), pool.submit(create, model=NAME, messages=HELLO)
        ranks.next(Generate), ranks.next(Generate)
        end()
        with pytest.raises(openai.APIError, match=why):
            list(stream)
        response = whole.exception().response
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert uploading.recv(12) == b"HTTP/1.1 503"


def test_a_closed_link_fails_every_request_and_ends_the_process(tmp_path):
    with front_process(tmp_path) as ranks:
        assert_all_are_told(ranks, ranks.close, "ranks have stopped")
        assert ranks.process.wait(10) == 0
        assert ranks.log.read_text() == ""


def test_a_failure_of_the_service_reaches_every_request():
    ours, theirs = socket.socketpair()
    with theirs, socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        ranks = MockRanks(ours, listener.getsockname()[1])
        front = pool.submit(asyncio.run, server.serve(ServedModel(new_setup(), TOKENIZER), Link(theirs), [], listener))
        try:
            assert_all_are_told(ranks, lambda: ranks.send(Failed(None, "rank 2 died")), "rank 2 died")
            front.result(2)
        finally:
            ranks.close()


def test_a_tokenizer_that_cannot_be_loaded_is_reported(tmp_path):
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket() as listener:
        link = Link(ours)
        link.send([new_setup(tmp_path)])
        assert server.run(theirs, listener) == 1
        [failure] = link.receive()
    assert failure.id is None
    assert "cannot load" in failure.message
