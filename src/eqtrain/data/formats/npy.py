"""NumPy's `.npy` and `.npz`, mapped into memory wherever they are not compressed."""

import functools
import struct
import tokenize
import zipfile
from pathlib import Path
from typing import IO

from numpy.lib import format as npy_format

from eqtrain._base.errors import InputError
from eqtrain.data.formats import stored

_PICKLED = "holds pickled objects, which could run code. Save arrays of numbers or strings instead."


def open_npy(path: Path) -> stored.StoredArray:
    """The array in a `.npy` file."""
    # `np.load` raises the same `ValueError` for pickles as for truncated files, and ignores surplus
    # data. So the header is checked here, where each fault can get its own advice.
    with path.open("rb") as file:
        header = read_header(str(path), file)
    if header.dtype.hasobject:
        raise InputError(f"{path} {_PICKLED}")
    header.require_exact_size(str(path), path.stat().st_size)
    if header.order == "F":  # Its rows are scattered, so it is copied.
        return stored.compressed(str(path), functools.partial(path.absolute().open, "rb"), header)
    return stored.uncompressed(str(path), path, header)


def open_npz(path: Path) -> dict[str, stored.StoredArray]:
    """The arrays of a `.npz` archive by name. `np.load` would read each one whole into memory."""
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not members:
            raise InputError(f"{path} is an archive without NumPy arrays. Unpack it first.")
        return {m.filename.removesuffix(".npy"): _open_member(path, archive, m) for m in members}


def _open_member(
    path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> stored.StoredArray:
    origin = f"{member.filename.removesuffix('.npy')!r} in {path}"
    with stored.reading(origin), archive.open(member) as file:
        header = read_header(origin, file)
    if header.dtype.hasobject:
        return stored.refused(origin, header.shape, header.dtype, f"{origin} {_PICKLED}")
    header.require_room(origin, member.file_size)
    if member.compress_type != zipfile.ZIP_STORED or header.order == "F":
        opener = functools.partial(_open_stream, path.absolute(), member.filename)
        return stored.compressed(origin, opener, header)
    with path.open("rb") as file:
        # An uncompressed member is a `.npy` file inside the archive, so it can be read in place.
        # A member's local header has 30 fixed bytes, and ends with the lengths of two more fields.
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
    return stored.uncompressed(origin, path, header._replace(offset=start + header.offset))


def _open_stream(path: Path, name: str) -> IO[bytes]:
    """A member of an archive. zipfile keeps the file open until the member is closed too."""
    with zipfile.ZipFile(path) as archive:
        return archive.open(name)


def read_header(origin: str, file: IO[bytes]) -> stored.Header:
    with stored.reading(origin, ValueError, SyntaxError, tokenize.TokenError):
        # Version 3 differs from version 2 only in the encoding of field names.
        if npy_format.read_magic(file) == (1, 0):
            shape, fortran, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = npy_format.read_array_header_2_0(file)
        if any(size < 0 for size in shape):
            raise ValueError(f"its shape is {shape}")
    return stored.Header(file.tell(), shape, dtype, "F" if fortran else "C")
