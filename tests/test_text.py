"""Decoding the bytes of tables and configuration files."""

import random

import pytest

from eqtrain import InputError
from eqtrain._base.text import decode, decode_value

WORDS = [
    ["cat", "dog", "x", "12"],
    ["café", "Müller", "Ærø", "€", "“q”", "ß", "œuf", "µm", "°C"],
    ["猫", "東京", "한국", "ねこ"],
    ["🐱", "✓", "👍🏽"],
    ["кот", "γάτα", "Łódź"],
]
DECLARATIONS = ["", "", "", "# coding: latin-1\n", "# charset=windows-1252\n", "# coding: utf-8\n"]


def random_texts():
    """Short and long tables and YAML files, each with the words of one script."""
    rng = random.Random(0)
    for _ in range(200):
        words = rng.choice(WORDS)
        line = rng.choice(["{}.png,{}\n", "{}.png\t{}\r\n", "key{}: {}\n"])
        lines = [line.format(n, rng.choice(words)) for n in range(rng.choice([1, 2, 5, 200]))]
        yield rng.choice(DECLARATIONS) + "".join(lines)


def test_utf_8_without_a_byte_order_mark():
    for text in random_texts():
        assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_byte_order_mark_is_refused(encoding):
    for text in random_texts():
        with pytest.raises(InputError, match=r"a\.csv .* byte order mark\. Save it as UTF-8"):
            decode(text.encode(encoding), "a.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_is_followed_and_removed(encoding):
    for text in [*random_texts(), "猫犬" * 1000, "\n"]:
        assert decode(f"\ufeff{text}".encode(encoding)) == text


def test_windows_1252():
    texts = [
        text for text in random_texts() if text.encode("cp1252", "ignore").decode("cp1252") == text
    ]
    assert len(texts) > 50
    for text in [*texts, "name: °C"]:
        assert decode(text.encode("cp1252")) == text


@pytest.mark.parametrize("text", ["file;label\n0.png;Ærø\nz.png;œuf", "a\tb\nz.png\t✓\n", "é", ""])
def test_valid_utf_8_is_never_taken_for_windows_1252(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_one_accent_at_the_end_of_a_large_file(encoding):
    text = "00000001_000.png,No Finding,058Y\n" * 400_000 + "é.png,Mass,018M\n"
    is_same = decode(bytearray(text.encode(encoding))) == text  # A diff would take minutes.
    assert is_same


def test_a_stray_zero_byte_is_refused_with_its_line():
    with pytest.raises(InputError, match="zero byte in line 2"):
        decode(b"file,age\na.png,\0\n")


def test_values_are_never_refused_or_merged_and_log_nothing(caplog):
    values = [b"B\xe4r", b"B\xf6r", "Bür".encode(), b"", b"\x81\0", b"\x8d\0"]
    assert list(map(decode_value, values)) == ["Bär", "Bör", "Bür", "", "\x81\0", "\x8d\0"]
    assert not caplog.records


@pytest.mark.parametrize(
    "data",
    [b"\x81\x8d\x8f\x90", b"\xef\xbb\xbfcaf\xe9\n", "a,b\n".encode("utf-16")[:-1]],
    ids=["binary", "windows-1252 after a utf-8 mark", "truncated utf-16"],
)
def test_other_bytes_are_no_text(data):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        decode(data)
