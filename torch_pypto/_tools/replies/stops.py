"""Ending a streamed text at a stop string."""

from collections.abc import Sequence


class Stops:
    """Passes on the text before the first stop string, and holds back what might begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self.found = False

    def feed(self, piece: str) -> str:
        if self.found:
            return ""
        text, self._held = self._held + piece, ""
        if starts := [at for each in self._strings if (at := text.find(each)) >= 0]:
            self.found = True
            return text[: min(starts)]
        longest = max(map(len, self._strings), default=0)
        for at in range(max(len(text) - longest + 1, 0), len(text)):
            if any(each.startswith(text[at:]) for each in self._strings):
                text, self._held = text[:at], text[at:]
                break
        return text

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
