"""What `treedecode generate` does with its model."""

import datetime
import signal
import time
from typing import Any

import torch
import typer
from transformers import TextStreamer

from ..api.store import Store
from ..engine.engine import Engine
from ..errors import Error
from ..transformers import Document, verify
from ..transformers.document import check_position_limit
from ..transformers.loading import Prompter, load_config, load_model
from ..transformers.ranks import Ranks
from ..transformers.sampling import Sampler
from .output import err
from .progress import PrefillProgress

INTERRUPTED = 75  # EX_TEMPFAIL: the same command will go on from here
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


class Interrupted(Exception):
    pass


class Job:
    """Checks all that it can before the weights are loaded."""

    def __init__(
        self, source: str, text: str, questions: list[str], new_tokens: int, sampling: dict[str, Any], verify: bool
    ) -> None:
        Sampler(**sampling)
        self._source, self._text, self._questions = source, text, questions
        self._new_tokens, self._sampling, self._verify = new_tokens, sampling, verify
        config, self._prompter = load_config(source), Prompter(source)
        self._prompts = self._tokenized(datetime.datetime.now())
        check_position_limit(config, max(map(len, self._prompts)), new_tokens)
        self._signalled = False

    def _tokenized(self, now: datetime.datetime) -> list[list[int]]:
        return [self._prompter.tokens(self._text, question, now) for question in self._questions]

    def load(self, dtype: str, device: str) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = load_model(self._source, dtype, device)

    def run(self, store: Store, **keywords: Any) -> None:
        self._ranks = Ranks(store)
        if isinstance(store, Engine) and store.device == "cpu":
            torch.set_num_threads(store._core.backend.threads)  # type: ignore[attr-defined]
        if not self._prompter.has_template:
            self._say("this model has no chat template, so it continues the context and the prompt as plain text")
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            with Document(self._model, store, **keywords) as document:
                if self._prompter.tells_the_date:
                    self._prompts = self._tokenized(
                        datetime.datetime.fromisoformat(self._ranks.broadcast(str(document.created)))
                    )
                for prompt in self._prompts:
                    self._answer(document, prompt)
        except Interrupted:
            store.close()  # all ranks are here, so this can take the checkpoint
            self._say("interrupted" + ("; the same command resumes the prefill" if keywords["name"] else ""))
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

    def _say(self, line: str) -> None:
        if self._ranks.rank == 0:
            err.print(line, soft_wrap=True)

    def _answer(self, document: Document, prompt: list[int]) -> None:
        show_progress = PrefillProgress(self._ranks.rank == 0)

        def progress(cached: int, total: int) -> None:
            show_progress(cached, total)
            self._stop_if_signalled()

        tokenizer, logits, times = self._prompter.tokenizer, [], []
        streamer = TextStreamer(tokenizer, skip_special_tokens=True) if self._ranks.rank == 0 else None
        configured = self._model.generation_config.eos_token_id
        ends = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}
        for token in document.generate(
            prompt, max_new_tokens=self._new_tokens, stop=ends, progress=progress, **self._sampling
        ):
            times.append(time.monotonic())
            if streamer:
                streamer.put(torch.tensor([token]))
            if self._verify:
                logits.append(document.logits.clone())
            self._stop_if_signalled()
        if streamer:
            streamer.end()
        speed = f" at {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s" if times[1:] else ""
        self._say(f"generated {len(times)} tokens{speed}" + ("" if token in ends else ", stopped by --max-new-tokens"))
        if self._verify:
            self._check(document, logits)

    def _check(self, document: Document, logits: list[Any]) -> None:
        if verify.stock_fits(document.cache):
            difference, changes = verify.logit_difference(document.cache, logits)
            self._say(
                f"verify: the largest logit difference from the stock model is {difference:.1e}, "
                f"and its top token differs at {changes} of {len(logits)} steps"
            )
        else:
            self._say("verify: the stock model's cache does not fit here, so logits are not compared")
        error, bound = verify.attention_error(document.cache)
        self._say(f"verify: sampled attention is {error:.1e} from float64 (relative L2; the bound is {bound:.0e})")
        if not error < bound:
            raise Error("attention is outside its error bound")
