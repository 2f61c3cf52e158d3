"""The front's view of the stored documents. Only threads use it, so a slow disk stalls no step."""

import datetime
import time
from pathlib import Path

import numpy as np

from ... import checks
from ...errors import Error, InvalidRequest
from ...kernels.abi import PAGE_TOKENS
from ...questions.fields import InvalidField
from ...questions.question import Source
from ...snapshot import library
from ...transformers.prefix_hashes import shared_tokens

LIST_EVERY_SECONDS = 1
MOST_CANDIDATES = 4


class Shelf:
    def __init__(self, state_dir: str | None) -> None:
        self._state_dir = Path(state_dir) if state_dir else None
        self._listed: list[library.Stored] = []
        self._listed_at = -np.inf

    def matching(self, prompt: list[int]) -> list[tuple[str, int]]:
        """Returns the documents with which the prompt begins, each with its shared tokens. The best comes first."""
        if not self._state_dir or len(prompt) <= PAGE_TOKENS:
            return []
        if time.monotonic() - self._listed_at > LIST_EVERY_SECONDS:
            try:
                self._listed = library.listed(self._state_dir, lambda _: None)
            except Error:
                self._listed = []
            self._listed_at = time.monotonic()
        tokens = np.array(prompt[:-1], np.int32) if self._listed else np.empty(0)
        found = [(stored.name, shared_tokens(stored.document, tokens)) for stored in self._listed]
        return sorted((pair for pair in found if pair[1] >= PAGE_TOKENS), key=lambda pair: -pair[1])[:MOST_CANDIDATES]

    def source(self, name: str) -> tuple[Source, datetime.datetime]:
        """Returns a document's text, and the date that its chat template was given."""
        try:
            if not self._state_dir:
                raise InvalidRequest("the server has no stored documents, since it was started without --state-dir")
            if not (stored := library.find(self._state_dir, checks.name(name))):
                raise InvalidRequest(f"the server has no document {name!r}: `treedecode documents list` shows its own")
            if not (content := stored.text_file()):
                raise InvalidRequest(f"{name!r} was stored without its text: send that in a message")
        except Error as error:
            raise InvalidField("document", str(error)) from None
        if (source := Source.decode(content)).raw:
            raise InvalidField("document", f"{name!r} was stored with --raw, so it does not suit a chat")
        return source, datetime.datetime.fromisoformat(stored.document["created"])
