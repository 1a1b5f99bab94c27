"""Turning the bytes of a user's file into text."""

import codecs
import math

import charset_normalizer


def decode(data: bytes | bytearray) -> str | None:
    """`data` as text, or `None` if it is not in UTF-8, UTF-16, UTF-32 or Windows-1252.

    A byte order mark is removed. UTF-32 needs one. An encoding that the text itself declares,
    as in `coding: latin-1`, is ignored, since it may be just a value in a table.
    """
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_possible_encodings(data),
        threshold=math.inf,  # Names and numbers look chaotic, but are no reason to refuse a file.
        preemptive_behaviour=False,
    )
    # The matches come best first, but that ranking can put "Ã©" (Windows-1252) before "é" (UTF-8).
    # Bytes are hardly ever valid UTF-8 by accident, so UTF-8 wins whenever it matches.
    match = max(matches, key=lambda match: match.encoding == "utf_8", default=None)
    return None if match is None else str(match)


def _possible_encodings(data: bytes | bytearray) -> list[str]:
    """The encodings to try. "utf_16" and "utf_32" match only after a byte order mark."""
    if data.startswith(codecs.BOM_UTF8):
        return ["utf_8"]
    # Almost any bytes are valid UTF-16: "name: °C" in Windows-1252 would pass for Chinese. Real
    # UTF-16 has a zero byte in every digit, separator and line break.
    start = data[:1000]
    if start.count(0) > len(start) / 10:
        return ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
    return ["utf_16", "utf_32", "utf_8", "cp1252"]
