"""Turning the bytes of a user's file into text."""

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decode(data: bytes | bytearray) -> str | None:
    """`data` as text, or `None` if it is not in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    # At the default threshold, short texts in Windows-1252 are refused as too chaotic.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0).best()
    return None if match is None else str(match)
