"""A tiny chat model with one token for each character, and its stock answers."""

import copy
import functools

import numpy as np
import torch
from models.tiny import new_model, new_tokenizer

from treedecode.transformers.attention import cache_keyword

TOKENIZER = new_tokenizer("{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{% endfor %}[assistant]")
WORDS = "the river ran past an old mill where nobody had worked since winter"


def story(words, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), words))


@functools.cache
def chat_model(device="cpu", seed=0):
    """It never ends an answer, and writes only printable characters."""
    model = new_model("llama", seed, vocab_size=len(TOKENIZER), max_position_embeddings=20_000, pad_token_id=None)
    model.lm_head.weight.data[94:] = 0
    return model.to(device)


def save_chat_model(folder, seed=0):
    for part in (chat_model("cpu", seed), TOKENIZER):
        part.save_pretrained(folder)
    return folder


@functools.lru_cache(4)
def stock_cache(text):
    """Eager attention is much faster in chunks."""
    keywords = {"max_new_tokens": 1, "prefill_chunk_size": 128, "return_dict_in_generate": True}
    return chat_model().generate(torch.tensor([TOKENIZER.encode(text)]), **keywords).past_key_values


def stock_text(prompt, count=6, **keywords):
    """The stock model prefills a text only once, for all questions that follow it after a blank line."""
    ids, cache = torch.tensor([TOKENIZER.encode(prompt)]), copy.deepcopy(stock_cache(prompt.rpartition("\n\n")[0]))
    tokens = chat_model().generate(ids, max_new_tokens=count, **keywords, **{cache_keyword(chat_model()): cache})
    return TOKENIZER.decode(tokens[0, ids.shape[1] :])


@torch.no_grad()
def is_stock_answer(text, question, answer):
    """Whether the stock model would choose each token of the answer. One pass tells that."""
    cache = copy.deepcopy(stock_cache(f"[user]{text}"))
    asked, answered = TOKENIZER.encode(f"[user]{text}\n\n{question}[assistant]"), TOKENIZER.encode(answer)
    ids = torch.tensor([(asked + answered)[cache.get_seq_length() : -1]])
    logits = chat_model()(ids, **{cache_keyword(chat_model()): cache}).logits
    return logits[0, -len(answered) :].argmax(1).tolist() == answered


def stock_answer(text, question, count=6, **keywords):
    return stock_text(f"[user]{text}\n\n{question}[assistant]", count, **keywords)
