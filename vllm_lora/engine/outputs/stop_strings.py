"""The search for a request's stop strings in its text."""

import functools
from collections.abc import Sequence


class StopStrings:
    """A request's stop strings, indexed by their last character when they are first needed."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings

    def find(self, text: str, num_searched: int) -> tuple[int, str] | None:
        """The end and the string of the match that ends first, after `num_searched` characters."""
        for end, character in enumerate(text[num_searched:], num_searched + 1):
            if (strings := self._by_ending.get(character)) and text.endswith(strings, 0, end):
                return end, next(one for one in strings if text.endswith(one, 0, end))
        return None

    @functools.cached_property
    def max_length(self) -> int:
        return max(map(len, self._strings))

    @functools.cached_property
    def _by_ending(self) -> dict[str, tuple[str, ...]]:
        found: dict[str, list[str]] = {}
        for string in self._strings:
            found.setdefault(string[-1], []).append(string)
        return {character: tuple(strings) for character, strings in found.items()}
