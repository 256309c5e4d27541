"""The exception for invalid user input, and suggestions for misspelled names."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_LISTED_NAMES = 30


class UserError(ValueError):
    """An invalid file, recipe or option. The message names the location, the cause and the correction."""


def format_suggestion(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names` to `unknown_name`, or else lists them."""
    names = sorted(known_names)
    if close_matches := get_close_matches(unknown_name, names, n=1):
        return f"Did you mean {close_matches[0]!r}?"
    if not names:
        return "There are none."
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[:_MAX_LISTED_NAMES], "..."]
    return f"Known: {', '.join(names)}."
