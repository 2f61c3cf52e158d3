"""`Document` with text: one question, a conversation and a batch. Rows of `model.generate` that share a prefix."""

import datetime

import pytest
import torch
import transformers
from asking import TOKENIZER, chat_model, stock_answer, stock_text, story
from support import ROOT, refused
from tiny import SANITIZES, assert_generates_as_stock, model_of, prompt

import treedecode
from treedecode.transformers import Document, attach
from treedecode.transformers.chat import encode_chat
from treedecode.transformers.prompter import Framing, Prompter

TEXT = story(500)


@pytest.fixture
def document(store, device):
    with Document(chat_model(device), store, text=f"{TEXT}\n \n", tokenizer=TOKENIZER) as document:
        yield document


def test_a_question_a_stop_string_and_a_conversation(document):
    expected, pieces = stock_answer(TEXT, "Who?", 12), []
    answer = document.ask("Who?", max_new_tokens=12, on_text=lambda text, _: pieces.append(text))
    assert (str(answer), "".join(pieces), answer.finish_reason, answer.cached_tokens) == (
        expected,
        expected,
        "length",
        0,
    )
    stopped = document.ask("Who?", max_new_tokens=12, stop=expected[4:7])
    assert (stopped.text, stopped.finish_reason) == (expected.partition(expected[4:7])[0], "stop")
    chat = document.conversation()
    first, second = (chat.ask(question, max_new_tokens=6) for question in ("Who?", "Why?"))
    assert second.text == stock_answer(TEXT, f"Who?[assistant]{first}[user]Why?")
    assert second.cached_tokens == first.prompt_tokens + 5


def test_a_batch_answers_each_question_as_if_alone(document):
    if not isinstance(document.cache.store, treedecode.Engine):
        with refused(naming="needs the model in an Engine"):
            document.ask_all(["Who?"])
        return
    questions, plain = [f"What is {'word ' * number}?" for number in range(5)], stock_answer(TEXT, "Who?")
    sampled = {"prompt": "Who?", "n": 3, "seed": 1}
    special = [
        {"prompt": "Who?", "max_tokens": 30_000},
        {"prompt": "Who?", "stop": plain[3]},
        {"prompt": "Who?", "repetition_penalty": 3.0},
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}],
    ]
    *answers, too_long, stopped, penalised, own_system, samples = document.ask_all(
        [*questions, *special, sampled], max_new_tokens=6
    )
    assert [answer.text for answer in answers] == [stock_answer(TEXT, question) for question in questions]
    assert all(answer.cached_tokens >= len(TEXT) for answer in answers)
    assert (too_long.finish_reason, "position limit" in too_long.error) == ("error", True)
    assert (stopped.text, stopped.finish_reason) == (plain.partition(plain[3])[0], "stop")
    assert penalised.text == stock_answer(TEXT, "Who?", repetition_penalty=3.0)
    assert own_system.text == stock_text(f"[system]Be brief.[user]{TEXT}\n\nWho?[assistant]")
    assert len({sample.text for sample in samples}) == 3
    assert [sample.text for sample in document.ask_all([sampled], max_tokens=6)[0]] == list(map(str, samples))


def test_more_questions_than_the_cache_holds_at_once():
    with treedecode.Engine(device="cpu", cache_size="3MiB") as engine:
        with Document(chat_model(), engine, text=TEXT, tokenizer=TOKENIZER, system="Hm.", raw=True) as document:
            answers = document.ask_all([str(number) for number in range(70)], max_tokens=3)
        assert engine.stats()["sequences"] == 0
    assert all(answer.cached_tokens >= len(TEXT) for answer in answers)
    assert [answers[number].text for number in (0, 69)] == [stock_text(f"Hm.\n\n{TEXT}\n\n{n}", 3) for n in (0, 69)]


@pytest.mark.download
def test_prompts_are_those_of_the_whole_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for text in ((ROOT / "tests" / "data" / "story.txt").read_text().rstrip(), "7" * 3001, "\u65e5" * 2500 + " "):
        prompter = Prompter(tokenizer, text, Framing(), datetime.datetime.now())
        for question in ("Who?", "\n\nWho?", " 12", "", *["<|im_end|>"] * SANITIZES):
            whole = encode_chat(tokenizer, [{"role": "user", "content": f"{text}\n\n{question}"}])
            assert prompter.encode([{"role": "user", "content": question}]).tolist() == whole
            assert whole[: len(prompter.tokens) - 1] == prompter.tokens[:-1].tolist()


def test_padded_rows_prefill_their_common_prefix_once(store, device):
    model, text, counts = model_of("llama", device), prompt(300, device=device)[0], []

    def batch(*lengths):
        rows = [torch.cat([text, prompt(length, seed=length, device=device)[0]]) for length in lengths]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")

    hook = model.get_input_embeddings().register_forward_hook(lambda _, ids, __: counts.append(ids[0].numel()))
    with attach(model, store) as cache, hook:
        for ids, most in [(batch(3, 20, 9), 400), (batch(12, 1), 50)]:
            counts.clear()
            model.generate(ids, attention_mask=ids > 0, past_key_values=cache, max_new_tokens=1)
            assert sum(counts) < most
            assert_generates_as_stock(model, cache, ids, attention_mask=ids > 0)
