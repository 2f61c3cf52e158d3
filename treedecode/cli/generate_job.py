"""The part of `treedecode generate` that needs torch. It loads the model and prints its answers."""

import datetime
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import typer

from ..api.store import Store
from ..engine.engine import Engine
from ..errors import Error
from ..transformers import Document, verify
from ..transformers.chat import encode_chat
from ..transformers.loading import load_config, load_model, load_tokenizer
from ..transformers.position_limit import check_position_limit
from ..transformers.ranks import Ranks
from ..transformers.reply import Piece, decode_reply
from ..transformers.sampling import Sampler
from .output import err
from .progress import PrefillProgress

INTERRUPTED = 75  # This is EX_TEMPFAIL, which tells a script that the same command will resume.
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


def _print_reply(pieces: Iterator[Piece], shown: bool) -> None:
    """The answer goes to standard output, and the reasoning to standard error."""
    was_reasoning = False
    for text, is_reasoning in pieces:
        if shown and text:
            if is_reasoning != was_reasoning:
                print("reasoning: " if is_reasoning else "\n", end="", file=sys.stderr, flush=True)
            print(text, end="", file=sys.stderr if is_reasoning else sys.stdout, flush=True)
            was_reasoning = is_reasoning
    if was_reasoning:
        print(file=sys.stderr)
    if shown:
        print(flush=True)


class Interrupted(Exception):
    pass


class GenerateJob:
    """The constructor checks all that it can, since loading the weights takes long."""

    def __init__(
        self,
        source: str,
        text: str,
        questions: list[str],
        new_tokens: int,
        sampling: dict[str, Any],
        verify: bool,
        max_model_len: int | None,
    ) -> None:
        Sampler(**sampling)
        self._source, self._text, self._questions = source, text, questions
        self._new_tokens, self._sampling, self._verify = new_tokens, sampling, verify
        config, self._tokenizer, self._max_model_len = load_config(source), load_tokenizer(source), max_model_len
        self._prompts = self._tokenized(datetime.datetime.now())
        check_position_limit(config, max(map(len, self._prompts)), new_tokens, max_model_len)
        self._signalled = False

    def _tokenized(self, now: datetime.datetime) -> list[list[int]]:
        chats = ([{"role": "user", "content": f"{self._text}\n\n{question}"}] for question in self._questions)
        return [encode_chat(self._tokenizer, chat, now) for chat in chats]

    def load(self, dtype: str, device: str) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = load_model(self._source, dtype, device)

    def run(self, store: Store, **keywords: Any) -> None:
        self._ranks = Ranks(store)
        if isinstance(store, Engine) and store.device == "cpu":
            torch.set_num_threads(store._core.backend.threads)  # type: ignore[attr-defined]
        if not self._tokenizer.chat_template:
            self._report("this model has no chat template, so it continues the context and the prompt as plain text")
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            with Document(self._model, store, max_model_len=self._max_model_len, **keywords) as document:
                # With today's date at its start, a named document would be prefilled again every day.
                if "strftime_now" in str(self._tokenizer.chat_template):
                    self._prompts = self._tokenized(
                        datetime.datetime.fromisoformat(self._ranks.broadcast(str(document.created)))
                    )
                for prompt in self._prompts:
                    self._answer(document, prompt)
        except Interrupted:
            store.close()  # All ranks are here, so this can take the checkpoint.
            self._report("interrupted" + ("; the same command resumes the prefill" if keywords["name"] else ""))
            raise typer.Exit(INTERRUPTED) from None
        except Error:
            store.close()
            raise

    def _on_signal(self, number: int, _: Any) -> None:
        if self._signalled and number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signalled = True

    def _stop_if_signalled(self) -> None:
        if any(self._ranks.gather(self._signalled)):
            raise Interrupted

    def _report(self, line: str) -> None:
        if self._ranks.rank == 0:
            err.print(line, soft_wrap=True)

    def _answer(self, document: Document, prompt: list[int]) -> None:
        show_progress = PrefillProgress(self._ranks.rank == 0)

        def progress(cached: int, total: int) -> None:
            show_progress(cached, total)
            self._stop_if_signalled()

        def recorded(tokens: Iterator[int]) -> Iterator[int]:
            for token in tokens:
                reply.append(token)
                times.append(time.monotonic())
                if self._verify:
                    logits.append(document.logits.clone())
                yield token
                self._stop_if_signalled()

        reply: list[int] = []
        times: list[float] = []
        logits: list[Any] = []
        configured = self._model.generation_config.eos_token_id
        ends = {self._tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}
        tokens = document.generate(
            prompt, max_new_tokens=self._new_tokens, stop=ends, progress=progress, **self._sampling
        )
        _print_reply(decode_reply(self._tokenizer, prompt, recorded(tokens)), shown=self._ranks.rank == 0)
        speed = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if times[1:] else ""
        self._report(
            f"generated {len(times)} tokens{speed}" + ("" if reply[-1] in ends else ", stopped by --max-new-tokens")
        )
        if self._verify:
            self._verify_answer(document, logits)

    def _verify_answer(self, document: Document, logits: list[Any]) -> None:
        if verify.stock_fits(document.cache):
            difference, changes = verify.logit_difference(document.cache, logits)
            self._report(
                f"verify: the largest logit difference from the stock model is {difference:.1e}, "
                f"and its top token differs at {changes} of {len(logits)} steps"
            )
        else:
            self._report("verify: the stock model's cache does not fit here, so logits are not compared")
        error, bound = verify.attention_error(document.cache)
        self._report(f"verify: sampled attention is {error:.1e} from float64 (relative L2; the bound is {bound:.0e})")
        if not error < bound:
            raise Error("attention is outside its error bound")
