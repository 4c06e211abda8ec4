"""Makes text fit for UTF-8.

A `str` can hold one half of a character such as an emoji, as `json.loads` gives it when a model's stream is cut between
the halves. These halves are UTF-16's surrogates, which UTF-8 and protobuf cannot carry.
"""

from typing import Any


def is_well_formed(text: str) -> bool:
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def well_formed(text: str) -> str:
    """Joins the halves that are side by side, and replaces any other with U+FFFD."""
    return text if is_well_formed(text) else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def with_well_formed_text(fields: Any) -> Any:
    """Applies `well_formed` to every text among the arguments of a protobuf class."""
    if isinstance(fields, dict):
        return {name: with_well_formed_text(value) for name, value in fields.items()}
    if isinstance(fields, list):
        return [with_well_formed_text(value) for value in fields]
    return well_formed(fields) if isinstance(fields, str) else fields


class TextStream:
    """Joins the halves of a character that arrive in consecutive pieces of text."""

    def __init__(self) -> None:
        self._first_half = ""

    def feed(self, piece: str) -> str:
        """Returns the text that is ready. A first half at the end waits for the next piece."""
        text = self._first_half + piece
        if "\ud800" <= text[-1:] <= "\udbff":
            self._first_half = text[-1]
            return well_formed(text[:-1])
        self._first_half = ""
        return well_formed(text)

    def rest(self) -> str:
        """Returns what stands for a first half whose second never came, or an empty string."""
        return well_formed(self._first_half)
