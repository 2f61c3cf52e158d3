"""Prompts are what the chat template means, and replies are split into reasoning and answer.

Each template imitates the style of one tested family: its control tokens, and what it does to a message's text.
"""

import datetime
import subprocess

import pytest
import torch
from support import CHILD_SECONDS, refused
from tiny import SANITIZES, new_model, new_tokenizer

from treedecode.cli.replies import print_reply
from treedecode.service import launcher
from treedecode.transformers.chat import encode_chat
from treedecode.transformers.reply import Piece, ReplyDecoder, control_tokens

DAY = datetime.datetime(2021, 3, 4)
CHATML = "{% for turn in messages %}<|im_start|>{{ turn.role ~ '\n' ~ turn.content }}<|im_end|>{% endfor %}<|im_start|>"
HARMONY = ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"]
# The values are the keywords of `new_tokenizer`, and the text that the template puts before and after a user's.
STYLES = {
    "llama": (
        {
            "template": "{% set day = strftime_now('%d %b %Y') if strftime_now is defined else 'unknown' %}"
            "<|start_header_id|>{{ day }}<|eot_id|>{{ messages[0].content | trim }}<|eot_id|>",
            "special": ["<|eot_id|>", "<|start_header_id|>"],
        },
        "<|start_header_id|>04 Mar 2021<|eot_id|>",
        "<|eot_id|>",
    ),
    "mistral": (
        {
            "template": "<s>[INST] {{ messages[0].content | trim }} [/INST]",
            "special": ["</s>", "<s>"],
            "sentencepiece": True,
        },
        "<s>[INST] ",
        " [/INST]",
    ),
    "qwen2": (
        {"template": CHATML, "special": ["<|im_end|>", "<|im_start|>"]},
        "<|im_start|>user\n",
        "<|im_end|><|im_start|>",
    ),
    "qwen3": (
        {"template": CHATML + "<think>", "special": ["<|im_end|>", "<|im_start|>"], "added": ["<think>"]},
        "<|im_start|>user\n",
        "<|im_end|><|im_start|><think>",
    ),
    "gemma": (
        {
            "template": "{% set body = messages[0].content %}<start_of_turn>"
            "{{ (body if body is string else body | map(attribute='text') | join) | trim }}<end_of_turn>",
            "special": ["<end_of_turn>", "<start_of_turn>"],
            "sentencepiece": True,
        },
        "<start_of_turn>",
        "<end_of_turn>",
    ),
    "gpt_oss": (
        {
            "template": '<|start|>{{ strftime_now("%Y-%m-%d") }}<|end|><|message|>{{ messages[0].content }}<|end|>',
            "special": HARMONY,
        },
        "<|start|>2021-03-04<|end|><|message|>",
        "<|end|>",
    ),
    "deepseek_v3": (
        {
            "template": "{{ '<|User|>' + messages[0].content + '<|Assistant|>' }}",
            "added": ["<|User|>", "<|Assistant|>"],
        },
        "<|User|>",
        "<|Assistant|>",
    ),
    "gpt2": ({"special": ["<|endoftext|>"]}, "", ""),
    "only parts": (
        {"template": "{% for part in messages[0].content %}{{ part.text }}{% endfor %}<|end|>"},
        "",
        "<|end|>",
    ),
}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("style", STYLES)
def test_the_prompt_is_what_the_template_means(style):
    keywords, before, after = STYLES[style]
    tokenizer, text = new_tokenizer(**keywords), "A {{ tale }}.\n\nWhy?"
    plain = encode_chat(tokenizer, user(text), DAY)
    assert plain == tokenizer.encode(before + text + after)
    assert encode_chat(tokenizer, user([{"type": "text", "text": text}]), DAY) == plain
    control = tokenizer.added_tokens_decoder
    for token in control.values():
        text = f"A {token.content} b{token.content}c"
        if not SANITIZES and tokenizer.chat_template:
            with refused(naming="upgrade transformers"):
                encode_chat(tokenizer, user(text), DAY)
            continue
        found = encode_chat(tokenizer, user(text), DAY)
        assert tokenizer.decode(found) == before + text + after
        assert [number for number in found if number in control] == [number for number in plain if number in control]


def test_several_turns_and_the_templates_own_options():
    tokenizer = new_tokenizer("{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ mood }}")
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    assert tokenizer.decode(encode_chat(tokenizer, messages, mood="calm")) == "system=s;user=u;assistant=a;user=u;calm"


@pytest.mark.parametrize(
    ("template", "content", "cause"),
    [
        ("{{ messages[0].role }}", "Why?", "leaves out"),
        ("{{ raise_exception('Roles must alternate') }}", "Why?", "Roles must alternate"),
        ("{% if %}", "Why?", "chat template"),
        (CHATML, [{"type": "image_url"}], "text parts"),
    ],
)
def test_what_a_template_cannot_take_is_refused(template, content, cause):
    with refused(naming=cause):
        encode_chat(new_tokenizer(template), user(content))


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "answer"),
    [
        ("Q", "One\n two<|return|>", "", "One\n two"),
        ("Q", "<think>\nHm.</think>\n\nNine o'clock", "Hm.", "Nine o'clock"),
        ("Q<think>\n", "Hm.</think>Nine", "Hm.", "Nine"),
        ("Q<think></think>\n", "Nine", "", "Nine"),
        ("Q", "<think>Cut sh", "Cut sh", ""),
        ("Q", "Use<think>tags</think>", "", "Use<think>tags</think>"),
        (
            "Q<|start|>assistant",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Nine<|return|>",
            "Hm.",
            "Nine",
        ),
    ],
)
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_reasoning_is_told_from_the_answer(prompt, reply, reasoning, answer, sentencepiece):
    tokenizer = new_tokenizer(special=HARMONY, added=["<think>", "</think>"], sentencepiece=sentencepiece)
    decoder = ReplyDecoder(tokenizer, control_tokens(tokenizer), tokenizer.encode(prompt))
    pieces = [*map(decoder.add, tokenizer.encode(reply)), decoder.flush()]
    parts = ["".join(piece.text for piece in pieces if piece.is_reasoning == kind) for kind in (True, False)]
    assert parts == [reasoning, answer]


def test_only_the_answer_goes_to_standard_output(capsys):
    print_reply(iter([Piece("H", True), Piece("m.", True), Piece("Nine", False)]))
    assert capsys.readouterr() == ("Nine\n", "reasoning: Hm.\n")


def test_a_piped_document_under_mpirun_and_an_answer_that_ascii_lacks(tmp_path):
    tokenizer = new_tokenizer("{{ messages[0].content }}")
    model = new_model("llama", vocab_size=len(tokenizer), max_position_embeddings=16)
    with torch.no_grad():  # With a large constant in every hidden state, the model can only write the euro sign.
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[tokenizer.convert_tokens_to_ids("\u20ac"), 0] = 100
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    (tmp_path / "second.txt").write_text("b" * 20)
    flags = ["--model=.", "--context=/dev/stdin", "--context=second.txt", "--prompt=Q", "--max-new-tokens=2"]
    flags += ["--max-model-len=200", "--device=cpu", "--cache-size=64MiB"]
    result = subprocess.run(
        launcher.mpirun(2, "-m", "treedecode", "generate", *flags),
        input="a" * 100,
        cwd=tmp_path,
        env=launcher.environment() | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
        timeout=CHILD_SECONDS,
    )
    assert (result.returncode, result.stdout) == (0, "\\u20ac\\u20ac\n"), result.stderr
    assert "prompt: 125 tokens" in result.stderr
