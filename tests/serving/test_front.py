"""The front process, as the openai package and plain HTTP clients see it. The ranks are a mock."""

import contextlib
import http.client
import json
import queue
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mock_ranks import (
    HELLO,
    KEY,
    MAX_MODEL_LEN,
    NAME,
    SANITIZES,
    TOKENIZER,
    TOOLS,
    events_for,
    front_process,
    ids_of,
    prompt_of,
)

# isort: split
import openai
from prometheus_client.parser import text_string_to_metric_families

from treedecode.serving.http.admission import FEWEST_PLACES, MOST_BODY_BYTES
from treedecode.serving.http.stream import MOST_UNREAD_CHUNKS
from treedecode.serving.messages import Load
from treedecode.transformers.batching.messages import Cancel, Failed, Generate, Token

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The openai package says this of text completions.
needs_parser = pytest.mark.skipif(not SANITIZES, reason="this version of transformers cannot parse token ids")


@pytest.fixture(scope="module")
def shared_ranks(tmp_path_factory):
    with front_process(tmp_path_factory.mktemp("front")) as ranks:
        yield ranks


@pytest.fixture
def ranks(shared_ranks):
    shared_ranks.reply, shared_ranks.received = None, queue.Queue()
    yield shared_ranks
    assert shared_ranks.log.read_text() == ""  # It has no key, no prompt and no traceback.


def chat(ranks, **fields):
    return ranks.client.chat.completions.create(**{"model": NAME, "messages": HELLO} | fields)


def begin(ranks, path, body=None, key=KEY, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", ranks.port, timeout=30)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def fetch(ranks, *arguments, **keywords):
    with contextlib.closing(begin(ranks, *arguments, **keywords)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text, response.headers


@pytest.mark.parametrize(
    ("reply", "fields", "text", "reason", "tokens"),
    [
        ("Nine €", {}, "Nine €", "stop", 9),
        ("Nine €", {"max_tokens": 7}, "Nine \ufffd", "length", 7),
        ("a EN END b", {"stop": ["END"]}, "a EN ", "stop", 8),
        ("cab", {"stop": "b"}, "ca", "stop", 2),
        ("a EN", {"stop": "END"}, "a EN", "stop", 5),
        ("a END", {"stop": "END", "max_tokens": 4}, "a EN", "length", 4),
    ],
)
def test_a_stream_joins_to_the_whole_answer(ranks, reply, fields, text, reason, tokens):
    ranks.reply = reply
    whole = chat(ranks, **fields)
    *chunks, last = chat(ranks, **fields, stream=True, stream_options={"include_usage": True})
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, reason)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (tokens - 1) + [reason]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (tokens - 1)
    assert (last.choices, last.usage, last.object) == ([], whole.usage, "chat.completion.chunk")
    assert (whole.usage.completion_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (tokens, 1)
    assert whole.usage.prompt_tokens == len(prompt_of(ranks.next(Generate)))


def test_several_prompts_with_choices_and_echo(ranks):
    ranks.reply = "yz"
    fields = {"model": NAME, "prompt": [ids_of("hello"), ids_of("w")], "n": 2, "echo": True, "logprobs": 2}
    whole = ranks.client.completions.create(**fields, max_tokens=1)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(["helloy"] * 2 + ["wy"] * 2))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 4)
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    chunks = list(ranks.client.completions.create(**fields, max_tokens=1, **options))
    assert chunks[-1].usage == whole.usage
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [top for part in own for top in part.logprobs.top_logprobs] == choice.logprobs.top_logprobs


def test_logprobs_have_bytes_and_are_finite(ranks):
    ranks.reply = "€"
    entries = chat(ranks, logprobs=True, top_logprobs=2, max_tokens=3).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "€"
    assert [top.logprob for top in entries[0].top_logprobs] == [entries[0].logprob, -9999]


@needs_parser
def test_reasoning_and_tool_calls_have_their_own_fields(ranks):
    ranks.reply = f"<think>\nHm.</think>\n\nI will look.\n{CALL}\n{CALL}"
    with ranks.client.chat.completions.stream(model=NAME, messages=HELLO, tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for choice in (chat(ranks, tools=TOOLS).choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "I will look.")
        assert [call.function.arguments for call in message.tool_calls] == ['{"city": "Oslo"}'] * 2
        assert (len({call.id for call in message.tool_calls}), choice.finish_reason) == (2, "tool_calls")
        assert chat(ranks, messages=[*HELLO, message]).choices  # An answer can be sent back as it is.
    single = chat(ranks, tools=TOOLS, parallel_tool_calls=False).choices[0]
    assert (len(single.message.tool_calls), single.finish_reason) == (1, "tool_calls")


@needs_parser
@pytest.mark.parametrize("reply", ['<tool_call>{"name": oh</tool_call> no', '<tool_call>{"name": oh no'])
def test_a_malformed_call_comes_as_text(ranks, reply):
    ranks.reply = reply
    message = chat(ranks, tools=TOOLS).choices[0].message
    assert (message.tool_calls, message.content) == (None, '{"name": oh no')


def test_a_stop_string_cancels_its_choice(ranks):
    with chat(ranks, stream=True, stop="b") as stream:
        order = ranks.next(Generate)
        ranks.send(*events_for(order, ids_of("cbd"))[:-1])
        assert [chunk.choices[0].finish_reason for chunk in stream] == [None, "stop"]
    assert ranks.next(Cancel) == Cancel(order.id, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_every_prompt(ranks, stream):
    with contextlib.closing(begin(ranks, "/v1/completions", {"prompt": ["a", "b"], "stream": stream})):
        expected = [Cancel(ranks.next(Generate).id) for _ in range(2)]
    assert [ranks.next(Cancel), ranks.next(Cancel)] == expected


def test_a_waiting_stream_gets_only_pings_and_the_server_is_healthy(ranks):
    with contextlib.closing(begin(ranks, "/v1/chat/completions", {"messages": HELLO, "stream": True})) as connection:
        response, events = connection.getresponse(), events_for(ranks.next(Generate), [])
        ranks.send(*events[:-1])
        assert response.readline() == b": ping\n"
        assert fetch(ranks, "/health", key=None)[0] == 200
        ranks.send(events[-1])
        assert response.read().endswith(b"}\n\ndata: [DONE]\n\n")


def test_a_reader_that_stalls_is_cancelled_and_harms_nobody(ranks):
    body = {"prompt": "a", "stream": True, "max_tokens": MAX_MODEL_LEN - 2}
    with contextlib.closing(begin(ranks, "/v1/completions", body)) as connection:
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        order, ranks.reply = ranks.next(Generate), "Fine"
        for _ in range(60):  # Each answer shows that the front has taken in the tokens before it.
            ranks.send(*[Token(order.id, 0, 70)] * (MOST_UNREAD_CHUNKS // 4))
            assert chat(ranks).choices[0].message.content == "Fine"
            if Cancel(order.id) in list(ranks.received.queue):
                break
        assert ranks.next(Cancel) == Cancel(order.id)
        assert b"chunks behind" in connection.getresponse().read()[-300:]


def test_others_are_served_while_a_huge_prompt_is_tokenized(ranks):
    ranks.reply, waits = "Fine", []
    with ThreadPoolExecutor(1) as pool:
        began, huge = time.monotonic(), pool.submit(fetch, ranks, "/v1/completions", {"prompt": "a b " * 150_000})
        while not huge.done():
            before = time.monotonic()
            assert chat(ranks).choices[0].message.content == "Fine"
            waits.append(time.monotonic() - before)
            time.sleep(0.05)
    assert max(waits) < (time.monotonic() - began) / 2
    assert (huge.result()[0], huge.result()[1]["error"]["code"]) == (400, "context_length_exceeded")


def test_a_prompt_larger_than_the_links_buffer_arrives_whole(ranks):
    ranks.reply, prompt = "a", [number % 250 for number in range(MAX_MODEL_LEN - 1)]
    assert fetch(ranks, "/v1/completions", {"prompt": prompt})[1]["usage"]["total_tokens"] == MAX_MODEL_LEN
    assert prompt_of(ranks.next(Generate)) == prompt


@pytest.mark.parametrize(("is_invalid", "status"), [(True, 400), (False, 503)])
def test_a_failure_of_one_request(ranks, is_invalid, status):
    with contextlib.closing(begin(ranks, "/v1/completions", {"prompt": ["a", "b"]})) as connection:
        first, second = ranks.next(Generate), ranks.next(Generate)
        ranks.send(Failed(first.id, "it does not fit", is_invalid))
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["message"]) == (status, "it does not fit")
    assert Cancel(second.id) in [ranks.next(Cancel), ranks.next(Cancel)]


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/v1/embeddings", {}, 404, None),
        ("/v1/completions", None, 405, None),
        ("/v1/completions", "{", 400, None),
        ("/v1/completions", "[]", 400, None),
        ("/v1/completions", "[" * 5000, 400, None),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, None),
        ("/v1/completions", '{"prompt": "\\ud800"}', 400, None),
        ("/v1/completions", '{"prompt": "a", "temperature": NaN}', 400, None),
        ("/v1/completions", '{"prompt": "a", "top_p": 1e999}', 400, "top_p"),
        ("/v1/completions", {"prompt": [288]}, 400, "prompt"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "model"),
        ("/v1/chat/completions", {"messages": HELLO, "audio": {}, "stream": True}, 400, "audio"),
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, 400, "messages"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_an_error_object(ranks, path, body, status, param):
    found, content, _ = fetch(ranks, path, body)
    assert (found, content["error"]["param"]) == (status, param)
    assert content["error"].keys() == {"message", "type", "param", "code"}
    assert not any(isinstance(message, Generate) for message in list(ranks.received.queue))


@pytest.mark.parametrize("key", [None, KEY[:-1], "é"])
def test_every_route_but_health_needs_the_key(ranks, key):
    for path in ("/v1/models", "/metrics", "/tokenize", "/detokenize", "/v1/completions", "/v1/chat/completions", "/"):
        status, content, _ = fetch(ranks, path, key=key)
        assert (status, content["error"]["code"]) == (401, "invalid_api_key")
    assert fetch(ranks, "/health", key=key)[0] == 200


def test_a_body_that_is_too_large_is_refused(ranks):
    assert fetch(ranks, "/v1/completions", "", **{"Content-Length": str(MOST_BODY_BYTES + 1)})[0] == 413
    assert fetch(ranks, "/v1/completions", (b" " * (MOST_BODY_BYTES // 64) for _ in range(65)))[0] == 413


def test_too_many_open_requests_are_refused_until_some_end(ranks):
    with contextlib.ExitStack() as connections:
        for _ in range(FEWEST_PLACES):
            connections.callback(begin(ranks, "/v1/completions", {"prompt": "a"}).close)
        numbers = {ranks.next(Generate).id for _ in range(FEWEST_PLACES)}
        with pytest.raises(openai.RateLimitError) as refusal:
            chat(ranks)
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert fetch(ranks, "/health")[0] == 200
    assert {ranks.next(Cancel).id for _ in numbers} == numbers
    ranks.reply = "Fine"
    assert chat(ranks).choices[0].message.content == "Fine"


def test_models_and_tokens(ranks):
    assert [(model.id, model.max_model_len) for model in ranks.client.models.list()] == [(NAME, MAX_MODEL_LEN)]
    assert ranks.client.models.retrieve(NAME).id == NAME
    assert fetch(ranks, "/v1/models/other")[0] == 404
    ids = ids_of("<s>abc")
    expected = {"count": 3, "max_model_len": MAX_MODEL_LEN, "tokens": ids, "token_strs": ["<s>", "ab", "c"]}
    assert fetch(ranks, "/tokenize", {"model": NAME, "prompt": "abc", "return_token_strs": True})[1] == expected
    assert fetch(ranks, "/detokenize", {"tokens": ids})[1] == {"prompt": "<s>abc"}
    templated = TOKENIZER.apply_chat_template(HELLO, return_dict=False)
    assert fetch(ranks, "/tokenize", {"messages": HELLO})[1]["tokens"] == templated


def test_metrics_count_what_happened(ranks):
    def read():
        families = text_string_to_metric_families(fetch(ranks, "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {(s.name.removeprefix("treedecode_"), *s.labels.values()): s.value for s in samples}

    before, ranks.reply = read(), "xyz"
    ranks.send(Load(2, 3, 0.25, 4))
    ranks.client.completions.create(model=NAME, prompt=[1] * 7, n=2)
    expected = {"num_requests_running": 2, "num_requests_waiting": 3, "kv_cache_usage_perc": 0.25}
    totals = {"num_preemptions": 4, "prompt_tokens": 7, "generation_tokens": 8, "prefix_cache_queries": 7}
    expected |= {f"{name}_total": count for name, count in (totals | {"prefix_cache_hits": 1}).items()}
    counts = {"time_to_first_token": 2, "inter_token_latency": 6, "request_time_per_output_token": 2}
    counts |= {"e2e_request_latency": 2, "request_queue_time": 1, "request_prefill_time": 1, "request_decode_time": 2}
    expected |= {f"{name}_seconds_count": count for name, count in counts.items()}
    grown = {key: value - before.get(key, 0) for key, value in read().items()}
    assert {name: grown[name,] for name in expected} == expected
    assert grown["request_success_total", "stop"] == 2


def test_the_front_ignores_signals_and_has_not_loaded_mpi(ranks):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        ranks.process.send_signal(number)
    time.sleep(0.3)
    assert fetch(ranks, "/health")[0] == 200
    assert "mpi4py/MPI" not in Path(f"/proc/{ranks.process.pid}/maps").read_text()
