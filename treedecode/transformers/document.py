"""`Document` answers questions about one long text, in words or in token ids."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .. import checks
from ..api.store import Store
from ..cache.footprint import CHUNK_TOKENS
from ..engine.engine import Engine
from ..errors import InvalidRequest, SnapshotError
from ..questions.question import Answer, Message, Source
from ..questions.text_files import without_blank_lines
from .answer_text import AnswerText, end_tokens
from .loading import load_tokenizer
from .named_document import Text
from .prompter import Framing, Prompter
from .token_document import Progress, TokenDocument

if TYPE_CHECKING:
    from ..questions.question import Question
    from .batching.batch import Batch


class Document(TokenDocument):
    """Holds one sequence for a model. Each prompt reuses the prefix that it shares with the one before.

    With a `name` the cache outlasts this object, in the store and its state directory. `graph=False` decodes eagerly.
    """

    def __init__(
        self,
        model: Any,
        store: Store,
        *,
        name: str | None = None,
        text: str | None = None,
        tokenizer: Any = None,
        system: str | None = None,
        raw: bool = False,
        cache_dtype: Any = None,
        chunk_tokens: int = CHUNK_TOKENS,
        graph: bool = True,
        max_model_len: int | None = None,
    ) -> None:
        for what, value in (("text", text), ("system", system)):
            if value is not None:
                checks.text(what, value)
        if text is None and (system is not None or checks.flag("raw", raw)):
            raise InvalidRequest("system and raw go with a text, and a stored document has its own")
        super().__init__(model, store, name, text is not None, cache_dtype, chunk_tokens, graph, max_model_len)
        self._tokenizer, self._name = tokenizer, name
        self._prompter: Prompter | None = None
        self._batch: Batch | None = None
        text = text and without_blank_lines(text)
        self._source = None if text is None else Source(text, *_origin(self.cache.model), system, raw)
        if self._source:
            try:
                self._open_text()
            except (InvalidRequest, SnapshotError):
                self.cache.free()
                raise

    def __enter__(self) -> "Document":
        return self

    def close(self) -> None:
        self._drop_batch()
        super().close()

    def _drop_batch(self) -> None:
        if self._batch:
            self._batch.free()
        self._batch = None

    @property
    def text(self) -> str:
        return self._open_text()[0].text

    def _open_text(self) -> tuple[Source, Prompter]:
        if not (self._source and self._prompter):
            named = self._named
            content = named.stored.text_file() if named and named.stored else None
            stored, own = Source.decode(content) if content else None, self._source
            # The same model may lie in another folder here, which is no reason to store the text again.
            is_same = stored and own and (own.text, own.system, own.raw) == (stored.text, stored.system, stored.raw)
            self._source = own if own and not is_same else stored
            if not self._source:
                raise InvalidRequest("this document has no text: pass text=, or the name of one stored with it")
            source, revision, _ = _origin(self.cache.model)
            self._tokenizer = self._tokenizer or load_tokenizer(source, revision=revision)
            framing, now = Framing(self._source.system, self._source.raw), self.created
            self._prompter = Prompter(self._tokenizer, self._source.text, framing, now)
            if named:
                is_stored = self._source is stored or not named.stored
                named.set_text(Text(self._source.encode(), self._prompter.tokens, bool(own), is_stored))
        return self._source, self._prompter

    def _text_tokens(self) -> Any:
        return self._prompter.tokens if self._prompter else super()._text_tokens()

    def prefill(self, tokens: Any = None, *, progress: Progress | None = None) -> None:
        """Caches the text, or else these token ids. Raises `SnapshotError` if a named document cannot be stored."""
        self._cache_rest(self._resume_text(self._open_text()[1].tokens if tokens is None else tokens), progress)
        self._finish_saving()
        if failure := self._storing_failure():
            raise SnapshotError(f"the document {self._name!r} is cached, but not stored: {failure}")

    def _storing_failure(self) -> str | None:
        return self._named.stored.failure if self._named and self._named.stored else None

    def score(self, tokens: Any, *, start: int = 1, progress: Progress | None = None) -> Any:
        """Returns the float32 log-probability of each of `tokens[start:]`, given the tokens before it."""
        return self._score(tokens, start, progress)

    def ask(
        self,
        question: str | list[Message],
        *,
        stop: str | Iterable[str] = (),
        on_text: Callable[[str, bool], object] | None = None,
        **keywords: Any,
    ) -> Answer:
        """Answers a question, or the last of a conversation's messages. The other keywords are those of `generate`.

        `on_text(text, is_reasoning)` is called for each token.
        """
        messages, stops = checks.messages(question), checks.stop_strings(stop)
        prompt, progress, cached = self._open_text()[1].encode(messages), keywords.pop("progress", None), list[int]()

        def note(tokens: int, total: int) -> None:
            cached.append(tokens)
            if progress:
                progress(tokens, total)

        ends = end_tokens(self.cache.model, self._tokenizer)
        tokens = self.generate(prompt, stop=ends, progress=note, **keywords)
        reply = AnswerText(self._tokenizer, prompt, cached[0], stops, on_text)
        for token in tokens:
            if reply.add(token, is_end=token in ends):
                break
        self._finish_saving()
        return reply.finish()

    def ask_all(self, questions: Iterable[str | list[Message] | dict[str, Any]], **settings: Any) -> list[Any]:
        """Answers the questions in one batch, and returns an `Answer` for each, or a list of them if it has an `n`.

        The settings are the model server's, and a question that is a dict may have its own beside its `prompt`.
        """
        from ..questions.question_file import checked_questions

        asked, answers = checked_questions(questions, settings), {}
        for question, samples in self._answer_all(asked):
            answers[question.id] = samples if "n" in question.fields else samples[0]
        return [answers[question.id] for question in asked]

    def _answer_all(
        self, questions: "list[Question]", progress: Progress | None = None, on_step: Callable[[], None] = lambda: None
    ) -> "Iterator[tuple[Question, list[Answer]]]":
        """Yields each question with its samples as it ends."""
        from .batching.batch import MOST_RUNNING, Batch

        engine, prompter = self.cache.store, self._open_text()[1]
        if not isinstance(engine, Engine):
            raise InvalidRequest("a batch of questions needs the model in an Engine's ranks, not a service's client")
        slots = min(sum(question.samples for question in questions), MOST_RUNNING)
        if not slots:
            return
        # This comes first, since a stored document decides the geometry that the graphs are made for.
        text = self._resume_text(prompter.tokens) if len(prompter.tokens) else None
        if not (self._batch and self._batch.suits(slots)):
            self._finish_saving()  # A save's copies would spoil the capture of a graph.
            self._drop_batch()
            self._batch = Batch(self.cache, engine, self._tokenizer, slots, self._chunk_tokens, self._graph)
        if text is not None:
            self._cache_rest(text, progress)

        def step() -> None:
            if self._named:
                self._named.advance()
            on_step()

        yield from self._batch.answer(questions, prompter, self._max_model_len, step)
        self._finish_saving()

    def conversation(self) -> "Conversation":
        return Conversation(self)


class Conversation:
    """The model sees all earlier questions and answers, of which only the newest are prefilled."""

    def __init__(self, document: Document) -> None:
        self._document, self.messages = document, list[Message]()

    def ask(self, question: str, **keywords: Any) -> Answer:
        """The keywords are those of `Document.ask`."""
        messages = [*self.messages, {"role": "user", "content": question}]
        answer = self._document.ask(messages, **keywords)
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return answer


def _origin(model: Any) -> tuple[str, str | None, dict[str, Any] | None]:
    """Returns the name, revision and RoPE scaling with which any job can load the model again."""
    source, (revision, rope_scaling) = str(model.name_or_path), getattr(model, "loaded_with", (None, None))
    return os.path.abspath(source) if os.path.isdir(source) else source, revision, rope_scaling
