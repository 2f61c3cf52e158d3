"""Streams answers from a model server, through the openai package."""

import contextlib
import os
import time
from collections.abc import Generator, Iterator
from typing import Any

import openai

from .. import checks
from ..errors import Error, InvalidRequest, Unauthorized, Unavailable
from ..questions.question import Answer
from .replies import Reply, TooLong

# A stream is never silent for long, but it begins only once the prompt is tokenized.
TIMEOUT = openai.Timeout(600, connect=10)
# The server would otherwise apply the model's own defaults, which the commands never do.
NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class ModelClient:
    def __init__(self, url: str, key: str, model: str | None) -> None:
        self._url = url
        # Clusters often set $http_proxy, and that proxy could read the key and the text.
        http = openai.DefaultHttpxClient(trust_env=url.startswith("https:"))
        self._client = openai.OpenAI(base_url=url, api_key=key, timeout=TIMEOUT, max_retries=0, http_client=http)
        with self._translating_errors():
            self.model = self._client.models.list(timeout=TIMEOUT.connect).data[0].id
        if model is not None and os.path.normpath(model) != os.path.normpath(self.model):
            raise InvalidRequest(f"--model is {model!r}, but the server at {url} has {self.model!r}: drop --model")

    @contextlib.contextmanager
    def _chunks(self, messages: list[Any], fields: dict[str, Any]) -> Iterator[Any]:
        given = {name: value for name, value in fields.items() if value is not None}
        body = NEUTRAL | given | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        create = self._client.chat.completions.create
        with (
            self._translating_errors(),
            create(model=self.model, messages=messages, stream=True, extra_body=body) as chunks,
        ):
            yield chunks

    def tokens_of(self, document: str) -> list[int]:
        """Returns those of a prompt with a stored document."""
        body = {"document": document, "messages": [{"role": "user", "content": "?"}]}
        with self._translating_errors():
            reply: Any = self._client.post(str(self._client.base_url.join("../tokenize")), body=body, cast_to=object)
        return reply["tokens"]

    def answers(self, messages: list[Any], fields: dict[str, Any]) -> list[Answer]:
        """Returns the samples of one question. They are streamed, since that keeps a long prefill from timing out."""
        answers = [Answer() for _ in range(fields.get("n", 1))]
        with self._chunks(messages, fields) as chunks:
            for chunk in chunks:
                for choice in chunk.choices:
                    answer, counts = answers[choice.index], chunk.usage
                    answer.text += choice.delta.content or ""
                    answer.reasoning += getattr(choice.delta, "reasoning", None) or ""
                    answer.completion_tokens += 1
                    answer.finish_reason = choice.finish_reason or answer.finish_reason
                    answer.prompt_tokens = counts.prompt_tokens
                    answer.cached_tokens = counts.prompt_tokens_details.cached_tokens
        if any(answer.finish_reason == "error" for answer in answers):
            raise Unavailable(f"the model server at {self._url} broke off its answer")
        return answers

    def stream(
        self, messages: list[Any], fields: dict[str, Any], reply: Reply
    ) -> Generator[tuple[str, bool], None, None]:
        """Yields each text and whether it is reasoning, and fills in `reply`. Closing this cancels the request."""
        start = None
        with self._chunks(messages, fields) as chunks:
            for chunk in chunks:
                start = start or time.monotonic()
                if counts := chunk.usage:
                    reply.prompt_tokens, reply.tokens = counts.prompt_tokens, counts.completion_tokens
                    reply.cached_tokens = getattr(counts.prompt_tokens_details, "cached_tokens", 0)
                for choice in chunk.choices:
                    reply.text += choice.delta.content or ""
                    reply.seconds, reply.finish_reason = time.monotonic() - start, choice.finish_reason
                    yield getattr(choice.delta, "reasoning", None) or "", True
                    yield choice.delta.content or "", False
        if not reply.finish_reason:
            raise Unavailable(f"the model server at {self._url} broke off its answer")

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except openai.AuthenticationError as error:
            raise Unauthorized(
                f"the model server at {self._url} refused the API key: set TREEDECODE_API_KEY to the key that it was "
                "started with, or unset it to use the endpoint file's token"
            ) from error
        except openai.APIError as error:
            raise self._translated(error) from error
        except Exception as error:  # Older releases of openai let their HTTP library's errors through in a stream.
            raise Unavailable(f"the exchange with the model server at {self._url} failed: {error!r}") from error

    def _translated(self, error: openai.APIError) -> Error:
        if isinstance(error, openai.APIConnectionError):
            cause = str(error.__cause__ or "") or error.message
            return Unavailable(f"the model server at {self._url} does not answer ({cause}): is it running?")
        told = error.body.get("message") if isinstance(error.body, dict) else None
        message = checks.printable(str(told or error.message)[:1000])
        if error.code == "context_length_exceeded":
            return TooLong(message.removeprefix("messages: "))
        kind = InvalidRequest if isinstance(error, openai.BadRequestError) else Unavailable
        return kind(f"the model server at {self._url} says: {message}")
