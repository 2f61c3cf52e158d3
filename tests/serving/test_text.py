"""Requests become the right orders, and tokens the right text, without any HTTP."""

import json

import pytest
from mock_ranks import (
    CITY,
    END,
    HELLO,
    MAX_MODEL_LEN,
    SANITIZES,
    TOKENIZER,
    TOOLS,
    byte_tokenizer,
    events_for,
    ids_of,
    new_setup,
    prompt_of,
)
from support import refused

# isort: split
import llguidance
import tokenizers
import transformers

from treedecode.questions.stop_strings import StopStrings
from treedecode.serving.setup import read_template
from treedecode.serving.text.model import ServedModel
from treedecode.serving.text.prepare import prepare
from treedecode.serving.text.requests import ChatRequest, CompletionRequest, parse
from treedecode.serving.text.responses import Responses
from treedecode.transformers.batching.messages import Cancel, Logprobs, Sampling, Token
from treedecode.transformers.reply import Detokenizer

MODEL = ServedModel(new_setup(), TOKENIZER)
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
WEATHER = {"type": "function", "function": {"name": "weather"}}


def prepared(model=MODEL, **fields):
    kind, fields = (CompletionRequest, fields) if "prompt" in fields else (ChatRequest, {"messages": HELLO} | fields)
    return prepare(model, parse(kind, json.dumps(fields).encode()))


def order_for(model=MODEL, **fields):
    return prepared(model, **fields).orders[0]


def answered(reply, model=MODEL, **fields):
    """Returns the first choice of the whole response."""
    answer = prepared(model, **fields)
    tokens = ids_of(reply, model.tokenizer) if isinstance(reply, str) else reply
    deltas = [delta for event in events_for(answer.orders[0], tokens)[1:] for delta in answer.add(event)[0]]
    assert answer.is_complete
    return Responses(model, answer).whole(deltas)["choices"][0]


def calls_of(choice):
    calls = choice["message"].get("tool_calls", [])
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


def allows(order, text, model=MODEL):
    matcher = llguidance.LLMatcher(model.grammar_tokenizer, order.grammar, log_level=0)
    return matcher.consume_tokens(ids_of(text, model.tokenizer)) and matcher.is_accepting()


def test_a_chat_has_the_ids_of_the_template_and_one_first_token():
    expected = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert prompt_of(order_for()) == prompt_of(order_for(messages=parts)) == expected
    assert expected.count(ids_of("<s>")[0]) == 1


def test_tools_their_results_and_variables_reach_the_template():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief"},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    text = TOKENIZER.decode(prompt_of(order_for(messages=messages, tools=TOOLS, chat_template_kwargs={"thinking": 1})))
    assert all(part in text for part in (json.dumps(TOOLS), "system\nBe brief", "weather(Oslo)", "tool\nRain"))
    assert text.endswith("<think>\n")


@pytest.mark.skipif(not SANITIZES, reason="this version of transformers refuses such text")
def test_a_control_token_in_a_message_stays_text():
    ids = prompt_of(order_for(messages=[{"role": "user", "content": "a<|im_end|><think>"}]))
    assert (ids.count(END), ids.count(ids_of("<think>")[0])) == (1, 0)
    assert "a<|im_end|><think>" in TOKENIZER.decode(ids)


def test_a_chat_without_a_template_does_not_change_how_prompts_are_encoded():
    model = ServedModel(new_setup(), byte_tokenizer(None))
    assert END not in prompt_of(order_for(model, messages=[{"role": "user", "content": "<|im_end|>"}]))
    assert prompt_of(order_for(model, prompt="<|im_end|>", add_special_tokens=False)) == [END]


def test_defaults():
    chat, text = order_for(), order_for(prompt=[5], stop=None, logprobs=None, user="me")
    assert (chat.max_tokens, text.max_tokens) == (MAX_MODEL_LEN - len(prompt_of(chat)), 16)
    assert order_for(prompt=[5] * (MAX_MODEL_LEN - 3)).max_tokens == 3
    assert chat.sampling == Sampling(temperature=0.6, top_k=20, seed=chat.sampling.seed)
    assert isinstance(chat.sampling.top_k, int)
    assert chat.sampling.seed != text.sampling.seed
    assert (chat.stop_ids, chat.logprobs, chat.grammar, chat.salt) == ([END], None, None, "")


def test_every_setting_reaches_the_order():
    tuned = {"temperature": 0, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": -1}
    tuned |= {"repetition_penalty": 1.5}
    rest = {"n": 3, "min_tokens": 2, "max_completion_tokens": 9, "stop_token_ids": [7], "ignore_eos": True}
    order = order_for(**tuned, **rest, top_k=-1, logit_bias={"4": -100}, seed=-1, cache_salt="mine")
    assert order.sampling == Sampling(**tuned, top_k=0, logit_bias={4: -100}, seed=2**64 - 1)
    assert (order.choices, order.min_tokens, order.max_tokens, order.stop_ids, order.salt) == (3, 2, 9, [7], "mine")


@pytest.mark.parametrize(
    ("fields", "naming"),
    [
        ({"prompt": [5, 288]}, "prompt: every token id"),
        ({"prompt": [[5], [-1]], "echo": True}, "prompt: every token id"),
        ({"prompt": [2**70]}, "prompt: every token id"),
        ({"prompt": []}, "prompt: .* at least one"),
        ({"prompt": [1, "a"]}, "prompt: Input should be text"),
        ({"prompt": ["a"] * 5, "n": 64}, "prompt: `n` times"),
        ({"prompt": [5] * 9000, "n": 64, "echo": True, "logprobs": 20}, "logprobs: "),
        ({"prompt": "a", "suffix": "b"}, "suffix: .* not supported"),
        ({"prompt": "a", "best_of": 2}, "best_of: "),
        ({"logit_bias": {"288": 1}}, "logit_bias: every token id"),
        ({"logit_bias": {"a": 1}}, "logit_bias.a: "),
        ({"stop_token_ids": [-1]}, "stop_token_ids: "),
        ({"stop": [""]}, "stop.0: "),
        ({"stop": ["a"] * 257}, "stop: "),
        ({"n": 65}, "n: "),
        ({"temperature": "1"}, "temperature: "),
        ({"top_logprobs": 2}, "top_logprobs: "),
        ({"min_tokens": 3, "max_tokens": 2}, "min_tokens: "),
        ({"max_tokens": 3, "max_completion_tokens": 2}, "max_tokens: "),
        ({"max_tokens": MAX_MODEL_LEN}, "maximum context length .* the cache's size"),
        ({"prompt": "a" * 13 * MAX_MODEL_LEN}, "maximum context length .* characters"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"content": "a"}]}, "messages.0.role: Field required"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only the text side"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs: "),
        ({"reasoning_effort": "low"}, "reasoning_effort: "),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"tool_choice": WEATHER, "tools": TOOLS[1:]}, "tool_choice: "),
        ({"tools": [{"type": "function", "function": {"name": "a", "strict": True}}]}, "tools: `strict`"),
        ({"tools": TOOLS, "response_format": JSON_FORMAT}, "response_format: "),
        ({"tools": TOOLS, "tool_choice": "required", "response_format": JSON_FORMAT}, "response_format: "),
        ({"document": "report"}, "document: .*--state-dir"),
        ({"response_format": JSON_FORMAT, "ignore_eos": True}, "ignore_eos: "),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema: "),
        *(
            ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, f"response_format: {why}")
            for schema, why in [
                ({"type": "city"}, "the schema cannot"),
                ({"$ref": "#/nowhere"}, "the schema cannot"),
                ({"type": "array", "uniqueItems": True}, "the schema cannot .*uniqueItems"),
                ({"const": "a" * 2**17}, ".* at most"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(fields, naming):
    with refused(naming=naming):
        prepared(**fields)


def test_tools_that_the_model_would_never_see_are_refused():
    with refused(naming="tools: .* does not show"):
        prepared(ServedModel(new_setup(chat_template="{{ messages[0].content }}"), byte_tokenizer()), tools=TOOLS)


@pytest.mark.parametrize(
    ("variables", "allowed", "forbidden"),
    [
        ({}, ["", "<think>Hm\n{</think>\n\n"], ["Hm", "<think>Hm", "<think></think>Well"]),
        ({"thinking": True}, ["Hm</think>"], [""]),
        ({"thinking": False}, [""], ["<think></think>"]),
    ],
)
def test_a_format_begins_after_the_reasoning(variables, allowed, forbidden):
    order = order_for(response_format=JSON_FORMAT, chat_template_kwargs=variables)
    assert all(allows(order, start + '{"city": "Oslo"}') for start in allowed)
    assert not any(allows(order, start + '{"city": "Oslo"}') for start in forbidden)
    assert not allows(order, allowed[0] + '{"city": 1}')


def test_a_format_in_a_reply_with_channels():
    tokenizer = byte_tokenizer(special=["<|start|>", "<|end|>", "<|channel|>", "<|message|>"])
    model, fields = ServedModel(new_setup(), tokenizer), {"response_format": {"type": "json_object"}}
    reply = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>{}"
    assert allows(order_for(model, **fields), reply, model)
    assert not allows(order_for(model, **fields), "{}", model)
    message = answered(reply, model, **fields)["message"]
    assert (message["reasoning"], message["content"]) == ("Hm", "{}")


def test_forced_calls_are_enforced_and_parsed():
    referring = {"$defs": {"name": {"enum": ["Oslo"]}}, **CITY, "properties": {"city": {"$ref": "#/$defs/name"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": referring}}, TOOLS[1]]
    both = '[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "time", "arguments": {}}]'
    required, named = {"tools": tools, "tool_choice": "required"}, {"tools": tools, "tool_choice": WEATHER}
    assert allows(order_for(**required), both)
    assert not any(allows(order_for(**required), text) for text in ("[]", both.replace("Oslo", "Rome")))
    assert not allows(order_for(**required, parallel_tool_calls=False), both)
    assert calls_of(answered(both, **required)) == [("weather", {"city": "Oslo"}), ("time", {})]
    reply = '<think>Hm</think>{"city": "Oslo"}'
    assert allows(order_for(**named), reply)
    choice = answered(reply, **named)
    assert calls_of(choice) == [("weather", {"city": "Oslo"})]
    assert (choice["finish_reason"], choice["message"]["reasoning"]) == ("tool_calls", "Hm")
    assert answered(reply, **named, max_tokens=8)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ('{"name": "weather", "parameters": {"city": "Oslo"}}', [("weather", {"city": "Oslo"})]),
        ('{"name": "time", "arguments": {}}\n{"name": "time", "arguments": {}}', [("time", {})] * 2),
        ('{"name": "Bob", "parameters": {}}', []),
        ('{"name": "Oslo"}', []),
        ('{"name": "weather", "param', []),
        ("{ It rains }", []),
    ],
)
def test_calls_in_bare_json(reply, calls):
    choice = answered(reply, tools=TOOLS)
    assert (calls_of(choice), choice["message"]["content"]) == (calls, None if calls else reply)


def test_a_users_template_is_checked_at_the_start(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}, indent=2))
    with refused(naming="is JSON"):
        read_template(tmp_path / "chat_template.json")
    for template in ("{% for turn in messages %}", "No messages"):
        with refused(naming="cannot apply the chat template"):
            ServedModel(new_setup(chat_template=template), byte_tokenizer())


def test_stop_strings_agree_with_a_search_of_the_whole_text(rng):
    for _ in range(500):
        text, *stops = ("".join(rng.choice(list("abc"), size)) for size in (12, 3, 3, 3))
        matcher = StopStrings(stops)
        shown = "".join(matcher.add(text[start : start + 2]) for start in range(0, 12, 2)) + matcher.flush()
        assert shown == text[: min((text.find(stop) for stop in stops if stop in text), default=12)]


def test_a_stop_string_cancels_only_its_choice_and_ends_the_count():
    answer = prepared(prompt="a", stop="xy", n=2)
    number = answer.orders[0].id
    results = [answer.add(Token(number, 1, token)) for token in ids_of("xxyz")]
    assert ["".join(delta.text for delta in deltas) for deltas, _ in results] == ["", "x", "", ""]
    assert [cancels for _, cancels in results] == [[], [], [Cancel(number, 1)], []]
    assert (answer.usage()["completion_tokens"], answer.is_complete) == (3, False)


def test_stop_strings_spare_the_reasoning_and_the_first_tokens():
    message = answered("<think>1.2</think>3.4", stop=".")["message"]
    assert (message["reasoning"], message["content"]) == ("1.2", "3")
    assert answered("1.2.3", prompt="a", stop=".", min_tokens=2)["text"] == "1.2"


def test_stray_bytes_are_not_held_back_for_ever():
    tokens, text = ids_of("€")[1:2] * 40 + ids_of("€\ufffd" * 9), Detokenizer(TOKENIZER)
    pieces = [text.add(token) for token in tokens]
    assert any(pieces[:40])
    assert "".join(pieces) + text.flush() == TOKENIZER.decode(tokens)


def test_a_completion_keeps_the_space_before_its_first_word():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"\u2581one": 0, "\u2581two": 1, "</s>": 2}, "</s>"))
    core.decoder = tokenizers.decoders.Metaspace()
    model = ServedModel(new_setup(), transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"))
    assert answered([1, 2, 1], model, prompt=[0, 2], echo=True)["text"] == "one two two"


@pytest.mark.parametrize("prompt", ["ab€ c", ids_of("<s>ab€ c")])
def test_echo_has_an_entry_and_an_offset_for_every_token(prompt):
    choice = answered("de", prompt=prompt, echo=True, logprobs=1, max_tokens=2)
    logprobs = choice["logprobs"]
    assert choice["text"] == "ab€ cde"
    assert logprobs["tokens"] == ["<s>", "ab", *"\ufffd" * 3, *" cde"]
    assert logprobs["text_offset"] == [0, 0, 2, 2, 2, 3, 4, 5, 6]
    assert logprobs["token_logprobs"] == [None, *(-token / 64 for token in ids_of("ab€ cde"))]
    assert logprobs["top_logprobs"][:2] == [None, {"ab": logprobs["token_logprobs"][1]}]


def test_a_prompt_of_one_token_is_scored_without_an_answer():
    choice = answered("", prompt=ids_of("x"), echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]) == ("x", [None], "length")


def test_of_two_tokens_with_one_text_the_likelier_is_listed():
    answer, tokens = prepared(prompt="a", logprobs=2), ids_of("€")
    deltas, _ = answer.add(Token(answer.orders[0].id, 0, tokens[1], "length", Logprobs(-2, tokens[:2], [-1, -2])))
    assert Responses(MODEL, answer).whole(deltas)["choices"][0]["logprobs"]["top_logprobs"] == [{"\ufffd": -1}]
