"""A real model behind the HTTP API, against stock transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
import torch
from jobs import cached_tokens, model_server
from models import smollm2
from models.tiny import new_model, new_tokenizer
from support import ROOT

MODEL, STORY = smollm2.MODEL, (ROOT / "tests" / "data" / "story.txt").read_text()
pytestmark = pytest.mark.download
JOBS = [
    pytest.param((1, "cpu"), marks=pytest.mark.slow, id="1"),
    pytest.param((3, "cpu"), id="3"),
    pytest.param((1, "cuda"), marks=pytest.mark.gpu, id="1-cuda"),
    pytest.param((3, "cuda"), marks=pytest.mark.gpu, id="3-cuda"),
]


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory, preloaded_for):
    """Its cache holds fewer than 600 tokens."""
    ranks, device = request.param
    flags = "--dtype=float32", f"--device={device}", f"--cache-size={30 // ranks}MiB"
    with model_server(tmp_path_factory.mktemp("job"), ranks, MODEL, *flags, preloaded=preloaded_for(device)) as job:
        yield job


model, tokenizer = smollm2.model, smollm2.tokenizer


def test_a_chat_is_that_of_the_stock_model(job, model, tokenizer):
    text = f"{STORY[:600]}\n\nWho leads the expedition?"
    turn = [{"role": "user", "content": text}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    stock = model.generate(ids, max_new_tokens=12, return_dict_in_generate=True, output_logits=True)
    tokens, expected = stock.sequences[0, ids.shape[1] :], torch.cat(stock.logits).log_softmax(1)
    answer, chunks = job.chat(text, 12, logprobs=True, top_logprobs=2), job.chat(text, 12, stream=True)
    (choice,) = answer.choices
    assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert choice.message.content == "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert answer.usage.prompt_tokens == ids.shape[1]
    found = torch.tensor([[top.logprob for top in each.top_logprobs] for each in choice.logprobs.content])
    torch.testing.assert_close(found, expected.topk(2).values, rtol=0, atol=1e-3)
    assert cached_tokens(job.chat(text, 1)) == ids.shape[1] - 1


def test_a_prompt_is_scored(job, model, tokenizer):
    ids = tokenizer.encode(STORY[:300])
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
    first, *found = job.complete(ids, 0, echo=True, logprobs=1).choices[0].logprobs.token_logprobs
    assert (first, found) == (None, pytest.approx(expected.tolist(), abs=1e-3))


def test_a_character_or_a_stop_string_may_span_tokens(job, tokenizer):
    assert len(tokenizer.encode("\U0001f9ed")) > 1
    prompt = "a\U0001f9ed b " * 5 + "a"
    whole = job.complete(prompt, 9).choices[0].text
    assert whole.startswith("\U0001f9ed b a")
    for stop, expected in [(None, whole), (["b a"], "\U0001f9ed "), (["\U0001f9ed c"], whole)]:
        assert job.complete(prompt, 9, stop=stop).choices[0].text == expected
        assert "".join(chunk.choices[0].text for chunk in job.complete(prompt, 9, stream=True, stop=stop)) == expected


class Capital(pydantic.BaseModel, extra="forbid"):
    is_in_europe: bool
    city: str = pydantic.Field(max_length=8)


def test_a_format_and_a_forced_call_are_enforced(job):
    question = "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    parsed = job.client.chat.completions.parse(model=job.model, messages=messages, response_format=Capital, seed=1)
    assert isinstance(parsed.choices[0].message.parsed, Capital)
    tool = {"type": "function", "function": {"name": "note", "parameters": Capital.model_json_schema()}}
    (choice,) = job.chat(question, 100, tools=[tool], tool_choice="required", parallel_tool_calls=False).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "note")
    assert Capital(**json.loads(call.function.arguments))


@pytest.fixture
def quick_job(request, tmp_path, tokenizer, preloaded_for):
    """Yields a server, its tokenizer, and how many requests overfill it. SmolLM2 would take minutes on CPUs."""
    (ranks, device), model, mebibytes, requests = request.param, MODEL, 30, 16
    if device == "cpu":
        model, mebibytes, requests, tokenizer = tmp_path, 3, 8, new_tokenizer()
        for part in (new_model("llama", vocab_size=len(tokenizer), head_dim=128), tokenizer):
            part.save_pretrained(model)
    flags = "--dtype=float32", f"--device={device}", f"--cache-size={mebibytes // ranks}MiB"
    with model_server(tmp_path, ranks, model, *flags, preloaded=preloaded_for(device)) as job:
        yield job, tokenizer, requests


@pytest.mark.slow
@pytest.mark.parametrize("quick_job", JOBS, indirect=True)
def test_concurrent_requests_answer_as_they_do_alone_although_some_are_paused(quick_job):
    job, tokenizer, requests = quick_job
    story, pauses = tokenizer.encode(STORY), job.metric("num_preemptions_total")

    def ask(number):
        prompt = story[50 * number :][: 5 + number]
        return job.complete(prompt, 150, number % 2, seed=number, top_k=10, ignore_eos=True).choices[0].text

    with ThreadPoolExecutor(requests) as pool:
        together = list(pool.map(ask, range(requests)))
    assert job.metric("num_preemptions_total") > pauses
    assert together == list(map(ask, range(requests)))
