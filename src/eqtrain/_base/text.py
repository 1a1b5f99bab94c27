"""Turning a user's bytes into text. Every reader does that here."""

from typing import TYPE_CHECKING

from eqtrain._base.errors import InputError

if TYPE_CHECKING:
    from bs4 import UnicodeDammit

# Bytes are hardly ever valid UTF-8 by accident, and nearly always valid Windows-1252.
_UNMARKED = ["utf-8", "windows-1252"]


def decode(data: bytes | bytearray, origin: object = "it") -> str:
    r"""A file's text, in the encoding of its byte order mark, or else in UTF-8 or Windows-1252.

    Anything else is refused, with a message that names `origin`.

    >>> decode(b"caf\xc3\xa9"), decode(b"caf\xe9")
    ('café', 'café')
    """
    read = _read(data)
    text, mark = read.unicode_markup or "", read.detector.sniffed_encoding
    if "\0" in text:
        line = len(text[: text.index("\0") + 1].splitlines())
        raise InputError(
            f"{origin} has a zero byte in line {line}, so it is damaged, or is UTF-16 without a "
            "byte order mark. Save it as UTF-8."
        )
    if text and read.original_encoding not in ([mark] if mark else _UNMARKED):
        raise InputError(
            f"{origin} is no text in UTF-8, Windows-1252 or UTF-16 with a byte order mark. "
            "Save it as UTF-8."
        )
    return text


def decode_value(data: bytes) -> str:
    """Like `decode`, for one value in a data set. It may be a binary id, so none is refused."""
    return _read(data).unicode_markup or ""


def _read(data: bytes | bytearray) -> "UnicodeDammit":
    from bs4 import UnicodeDammit  # This takes a tenth of a second, which `--help` need not wait.

    # Latin-1 takes any bytes, so the library never gets as far as guessing. It would log empty
    # bytes as a failure, but not an empty string.
    return UnicodeDammit(bytes(data) or "", user_encodings=[*_UNMARKED, "latin-1"])  # pyright: ignore[reportArgumentType]
