"""Finds stop strings in text that arrives piece by piece."""

import bisect


class StopStrings:
    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = sorted(stops), ""
        self.found = False

    def add(self, text: str) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if self.found or not self._stops or not text:
            return "" if self.found else text
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(starts)]
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
