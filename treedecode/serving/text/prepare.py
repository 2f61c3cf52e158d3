"""Checks a request and turns it into orders for the ranks. A long prompt takes seconds."""

import array
import itertools
import secrets

from ...questions.fields import InvalidField
from ...transformers.batching.messages import Generate, Sampling, sampling_of
from .answer import Answer
from .choice import Choice
from .grammars import checked_grammar
from .model import ServedModel
from .prompts import Prompt, encode_conversation, encode_prompt, listed_prompts, refuse_hopeless, too_long
from .reply_format import ReplyFormat, reply_format
from .requests import ChatRequest, CompletionRequest

MOST_REQUEST_CHOICES = 256  # This limits `n` times the number of prompts.
MOST_PROMPT_LOGPROBS = 1 << 23
DEFAULT_COMPLETION_TOKENS = 16
Request = ChatRequest | CompletionRequest
_order_ids = itertools.count()


def prepare(model: ServedModel, request: Request) -> Answer:
    model.check_name(request.model)
    model.check_ids("stop_token_ids", request.stop_token_ids)
    model.check_ids("logit_bias", list(map(int, request.logit_bias)))
    logprobs, form = _logprobs(request), reply_format(model, request)
    prompts = [_chat_prompt(model, request)] if isinstance(request, ChatRequest) else _prompts(model, request)
    grammar = _grammar(model, request, form, prompts[0])
    orders = [
        Generate(
            id=next(_order_ids),
            prompt=array.array("i", prompt.ids).tobytes(),
            max_tokens=_max_tokens(model, request, prompt),
            sampling=_sampling(model, request),
            stop_ids=sorted({*request.stop_token_ids, *([] if request.ignore_eos else model.setup.end_tokens)}),
            min_tokens=request.min_tokens,
            choices=request.n,
            logprobs=logprobs,
            prompt_logprobs=None if prompt.offsets is None else logprobs,
            grammar=grammar,
            salt=request.cache_salt,
            documents=model.shelf.matching(prompt.ids) if prompt.offsets is None else [],
        )
        for prompt in prompts
    ]
    one_call = isinstance(request, ChatRequest) and not request.parallel_tool_calls
    choices = [
        Choice(index, prompt, form.new_parser(model, prompt.ids), request.stop, request.min_tokens, one_call)
        for index, (prompt, _) in enumerate(itertools.product(prompts, range(request.n)))
    ]
    return Answer(request, orders, choices)


def _chat_prompt(model: ServedModel, request: ChatRequest) -> Prompt:
    contents = [message.content or "" for message in request.messages if message.role != "assistant"]
    sizes = (len(text) if isinstance(text, str) else sum(len(part.text) for part in text) for text in contents)
    refuse_hopeless(model, "messages", sum(sizes))
    return _checked(model, "messages", Prompt(encode_conversation(model, request)))


def _prompts(model: ServedModel, request: CompletionRequest) -> list[Prompt]:
    listed = listed_prompts(request)
    if len(listed) * request.n > MOST_REQUEST_CHOICES:
        raise InvalidField("prompt", f"`n` times the number of prompts may be at most {MOST_REQUEST_CHOICES}")
    prompts = [_checked(model, "prompt", encode_prompt(model, request, given)) for given in listed]
    scored = sum(len(prompt.offsets or ()) for prompt in prompts)
    if scored * request.n * ((request.logprobs or 0) + 1) > MOST_PROMPT_LOGPROBS:
        raise InvalidField("logprobs", f"`echo` can return at most {MOST_PROMPT_LOGPROBS} log-probabilities")
    return prompts


def _checked(model: ServedModel, field: str, prompt: Prompt) -> Prompt:
    if not prompt.ids:
        raise InvalidField(field, "a prompt needs at least one token")
    if len(prompt.ids) > model.setup.max_model_len:
        raise too_long(model, field, f"the prompt has {len(prompt.ids)} tokens")
    model.check_ids(field, prompt.ids)  # A tokenizer can have more tokens than its model.
    return prompt


def _max_tokens(model: ServedModel, request: Request, prompt: Prompt) -> int:
    wanted, room = request.max_tokens, model.setup.max_model_len - len(prompt.ids)
    if isinstance(request, ChatRequest):
        field, default = "messages", room
        if request.max_completion_tokens is not None:
            if wanted not in (None, request.max_completion_tokens):
                raise InvalidField("max_tokens", "it differs from `max_completion_tokens`; give only one")
            wanted = request.max_completion_tokens
    else:
        field, default = "prompt", min(room, DEFAULT_COMPLETION_TOKENS)
    if wanted is None:
        wanted = max(default, request.min_tokens, 1)
    if wanted > room:
        raise too_long(model, field, f"the prompt has {len(prompt.ids)} tokens and the answer may take {wanted}")
    if request.min_tokens > wanted:
        raise InvalidField("min_tokens", "it must not exceed `max_tokens`")
    return wanted


def _sampling(model: ServedModel, request: Request) -> Sampling:
    given = request.model_dump(include=set(Sampling.__struct_fields__), exclude_none=True)
    return sampling_of({"seed": secrets.randbits(64)} | model.setup.defaults | given, model.setup.vocabulary)


def _logprobs(request: Request) -> int | None:
    if isinstance(request, CompletionRequest):
        return request.logprobs
    if request.top_logprobs and not request.logprobs:
        raise InvalidField("top_logprobs", "it needs `logprobs` to be true")
    return request.top_logprobs if request.logprobs else None


def _grammar(model: ServedModel, request: Request, form: ReplyFormat, prompt: Prompt) -> str | None:
    if form.rules is None:
        return None
    for field in ("ignore_eos", "min_tokens", "continue_final_message"):
        if getattr(request, field, False):
            raise InvalidField(field, "it cannot be combined with a response format or a forced tool call")
    return checked_grammar(model, form.field, form.rules, prompt.ids if isinstance(request, ChatRequest) else None)
