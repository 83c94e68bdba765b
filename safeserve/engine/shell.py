"""Commands that are printed for a person to paste into a shell."""

import shlex
from collections.abc import Iterable

_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "'": r"\'", "\\": "\\\\"}


def _escaped(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    # Python reads an argument's bytes that are not UTF-8 as these surrogates.
    errors = "surrogateescape" if "\udc80" <= character <= "\udcff" else "surrogatepass"
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors=errors))


def quote(word: str) -> str:
    """One word on one line. Terminals and log prefixes would alter a raw newline or tab, so those go in `$'...'`."""
    return shlex.quote(word) if word.isprintable() else f"$'{''.join(map(_escaped, word))}'"


def join(words: Iterable[str]) -> str:
    return " ".join(map(quote, words))
