"""The work of `treedecode generate`: storing a document, streaming answers, or answering a batch of questions."""

import datetime
import functools
import time
from typing import Any

from ..comm.world import is_first_rank
from ..errors import Error, InvalidRequest
from ..questions.question import Question
from ..transformers import Document, verify
from ..transformers.identity import identify
from ..transformers.position_limit import check_position_limit
from ..transformers.prompter import Framing, Prompter
from .batch_output import BatchOutput
from .model_job import ModelJob
from .output import err
from .replies import ReplyPrinter, summary


class TextJob(ModelJob):
    """Without questions, it prefills the document and stores it."""

    def __init__(
        self, source: str, revision: str | None, rope_scaling: Any, document: dict[str, Any], is_stored: bool
    ) -> None:
        """A text that `is_stored` is not given to the `Document`, which would otherwise write it back."""
        unread = {"text": None, "system": None, "raw": False} if is_stored else {}
        super().__init__(source, revision, rope_scaling, document | unread)
        self._text = document["text"]
        framing, now = Framing(document["system"], document["raw"]), datetime.datetime.now()
        self._prompter = Prompter(self._tokenizer, document["text"], framing, now)
        self._check_length(len(self._prompter.tokens), 0)
        if is_first_rank() and not (self._tokenizer.chat_template or document["raw"]):
            err.print("this model has no chat template, so it continues the context and the prompt as plain text")

    def _check_length(self, prompt_tokens: int, new_tokens: int) -> None:
        check_position_limit(self._config, prompt_tokens, new_tokens, self._keywords["max_model_len"])

    def _work(self, document: Document) -> None:
        if document.text != self._text:
            raise InvalidRequest("another job has just replaced the document's text: run the command again")
        self._use(document)

    def _use(self, document: Document) -> None:
        document.prefill(progress=self._progress("document"))
        self._report(f"the document {self._keywords['name']!r} is stored, with {document.cache.length:,} tokens")


class StreamingJob(TextJob):
    def __init__(self, questions: list[str], settings: dict[str, Any], verify: bool, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._questions, self._settings, self._verify = questions, settings, verify
        prompts = (self._prompter.encode([{"role": "user", "content": question}]) for question in questions)
        self._check_length(max(map(len, prompts)), settings["max_new_tokens"])

    def _use(self, document: Document) -> None:
        for question in self._questions:
            self._answer(document, question)

    def _answer(self, document: Document, question: str) -> None:
        def on_text(text: str, is_reasoning: bool) -> None:
            times.append(time.monotonic())
            if self._verify:
                logits.append(document.logits.clone())
            printer.add(text, is_reasoning)
            self._stop_if_asked()

        times, logits = list[float](), list[Any]()
        with ReplyPrinter(shown=self._ranks.rank == 0) as printer:
            answer = document.ask(question, on_text=on_text, progress=self._progress(), **self._settings)
        count, stopped_by = answer.completion_tokens, "--max-new-tokens" if answer.finish_reason == "length" else None
        self._report(summary(count, times[count - 1] - times[0], stopped_by))
        if self._verify:
            self._verify_answer(document, logits[:count])

    def _verify_answer(self, document: Document, logits: list[Any]) -> None:
        if verify.stock_fits(document.cache):
            difference, changes = verify.logit_difference(document.cache, logits)
            self._report(
                f"verify: the largest logit difference from the stock model is {difference:.1e}, "
                f"and its top token differs at {changes} of {len(logits)} steps"
                + ("; both ran on the same cut weights" if document.cache.partition else "")
            )
        else:
            self._report("verify: the stock model's cache does not fit here, so logits are not compared")
        error, bound = verify.attention_error(document.cache)
        self._report(f"verify: sampled attention is {error:.1e} from float64 (relative L2; the bound is {bound:.0e})")
        if not error < bound:
            raise Error("attention is outside its error bound")


class BatchJob(TextJob):
    def __init__(self, questions: list[dict[str, Any]], output: str | None, **keywords: Any) -> None:
        self._questions, document = [Question(**fields) for fields in questions], keywords["document"]
        self._has_file = output not in (None, "-")
        if is_first_rank():
            self._output = BatchOutput(output, self._questions, [document[key] for key in ("text", "system", "raw")])
        super().__init__(**keywords)

    def _resumable_part(self) -> str | None:
        return "the questions that are left" if self._has_file else super()._resumable_part()

    def _use(self, document: Document) -> None:
        maker, left = identify(document.cache.model), list[str]()
        model = [maker["fingerprint"], maker["dtype"], document.cache.sequences[0].dtype]
        self._write_on_rank_0(lambda: left.extend(str(question.id) for question in self._output.begin(model)))
        self._stop_if_asked()
        wanted = set(self._ranks.broadcast(left))
        questions = [question for question in self._questions if str(question.id) in wanted]
        for question, answers in document._answer_all(questions, self._progress("document"), self._stop_if_asked):
            self._write_on_rank_0(functools.partial(lambda *ended: self._output.add(*ended), question, answers))
        self._write_on_rank_0(lambda: self._output.end())
        self._stop_if_asked()
