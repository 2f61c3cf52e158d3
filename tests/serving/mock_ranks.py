"""A small tokenizer, and ranks that send scripted tokens to a real front process."""

import array
import contextlib
import json
import queue
import select
import socket
import subprocess
import sys
import threading

import pytest

for package in ("transformers", "llguidance", "msgspec", "pydantic", "starlette", "uvicorn", "openai"):
    pytest.importorskip(package)

import openai  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402

from treedecode.serving.link import Link  # noqa: E402
from treedecode.serving.messages import Ready, Setup  # noqa: E402
from treedecode.transformers.batching import messages  # noqa: E402

KEY, NAME, MAX_MODEL_LEN = "the-secret-key", "tiny", 400_000
TEMPLATE = (
    "<s>{% if tools %}{{ tools | tojson }}<tool_call></tool_call>{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' + turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
    "{% if thinking is defined %}<think>\n{% if not thinking %}</think>\n{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
HELLO = [{"role": "user", "content": "Hello"}]


def byte_tokenizer(template=TEMPLATE, special=()):
    """Each byte is a token, and so is "ab". A text begins with <s>."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|im_end|>", "<|im_start|>", "<s>", *special])
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    core.add_tokens([tokenizers.AddedToken(tag, special=False, normalized=False) for tag in tags])
    first = [("<s>", core.token_to_id("<s>"))]
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=first)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", chat_template=template)


TOKENIZER = byte_tokenizer()
END, VOCABULARY = TOKENIZER.eos_token_id, 288
SANITIZES = hasattr(TOKENIZER, "sanitize_control_tokens")


def ids_of(text, tokenizer=TOKENIZER):
    return tokenizer.encode(text, add_special_tokens=False)


def prompt_of(order):
    return array.array("i", order.prompt).tolist()


def new_setup(source="", **changes):
    fields = {"source": str(source), "revision": None, "name": NAME, "api_key": KEY, "chat_template": None}
    fields |= {"vocabulary": VOCABULARY, "max_model_len": MAX_MODEL_LEN, "limit_reason": "set by the cache's size"}
    fields |= {"max_num_seqs": 4, "end_tokens": [END], "defaults": {"temperature": 0.6, "top_k": 20.0}}
    return Setup(**fields | changes)


def save_model(folder):
    TOKENIZER.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3"}))
    return folder


def scores(token, count):
    """The token itself is the likeliest, and the others are impossible."""
    return messages.Logprobs(
        -token / 64, [token, *range(1, count)][:count], [-token / 64, *[-float("inf")] * 20][:count]
    )


def events_for(order, tokens):
    """What the ranks send if each choice is these tokens and then the end token."""
    events = [messages.Started(order.id)]
    if order.prompt_logprobs is not None:
        scored = [scores(token, order.prompt_logprobs) for token in prompt_of(order)[1:]]
        events += [messages.Scored(order.id, scored[start : start + 3]) for start in range(0, len(scored), 3)]
    events.append(messages.Prefilled(order.id, 1))
    for count, token in enumerate([*tokens, END][: order.max_tokens], 1):
        reason = "stop" if token in order.stop_ids else "length" if count == order.max_tokens else None
        logprobs = None if order.logprobs is None else scores(token, order.logprobs)
        events += [messages.Token(order.id, choice, token, reason, logprobs) for choice in range(order.choices)]
    return events


class MockRanks:
    """Answers each order with `reply`, or not at all if that is None."""

    def __init__(self, connected, port):
        self.link, self.reply, self.received = Link(connected), None, queue.Queue()
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=30)
        self._lock, self._closing = threading.Lock(), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, *events):
        with self._lock:
            self.link.send(events)

    def next(self, kind):
        while not isinstance(message := self.received.get(timeout=60), kind):
            continue
        return message

    def close(self):
        self._closing = True
        self._thread.join()
        self.link.socket.close()

    def _run(self):
        while not self._closing and not self.link.closed:
            select.select([self.link.socket], [self.link.socket] if self.link.unsent else [], [], 0.02)
            with self._lock:
                self.link.flush()
            for message in self.link.receive():
                reply = self.reply
                self.received.put(message)
                if isinstance(message, messages.Generate) and reply is not None:
                    self.send(*events_for(message, ids_of(reply)))


@contextlib.contextmanager
def front_process(folder):
    """Yields the ranks. Their `process` is the front, whose output goes to their `log`."""
    ours, theirs = socket.socketpair()
    with theirs, socket.create_server(("127.0.0.1", 0)) as listener, open(folder / "log", "w") as log:
        numbers = [theirs.fileno(), listener.fileno()]
        command = [sys.executable, "-m", "treedecode.serving.http", *map(str, numbers)]
        process = subprocess.Popen(command, pass_fds=numbers, stdout=log, stderr=log)
        ranks = MockRanks(ours, listener.getsockname()[1])
    ranks.process, ranks.log = process, folder / "log"
    try:
        ranks.send(new_setup(save_model(folder)))
        assert ranks.next(messages.Message) == Ready()
        yield ranks
    finally:
        ranks.close()
        process.kill()
        process.wait()
