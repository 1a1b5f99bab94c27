"""DICOM images, as a viewer first shows them: rescaled, windowed, and with bone in white.

pydicom parses the files. imagecodecs decodes those of the JPEG family, because pydicom's own
plug-ins for them take three more packages, one of them under the GPL.
"""

import functools
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any

import numpy as np
from jaxtyping import Float, Real

from eqtrain.data.formats import samples
from eqtrain.data.formats.samples import Samples, UnreadableImage

HEADER_BYTES = 132
_FIRST_GROUPS = b"\x02\0", b"\x08\0", b"\0\x08"
_GREY = ("MONOCHROME1", "MONOCHROME2")
_COLOUR = ("RGB", "PALETTE COLOR", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
_MAX_INFLATED_BYTES = 4 * samples.MAX_PIXELS


def is_dicom(header: bytes) -> bool:
    """Old files lack the signature, and begin with an element of group 2 or 8, in either order."""
    return header[128:HEADER_BYTES] == b"DICM" or header.startswith(_FIRST_GROUPS)


def is_grey(file: IO[bytes]) -> bool:
    return _parse(file, stop_before_pixels=True).PhotometricInterpretation in _GREY


def read_profile(file: IO[bytes]) -> bytes | None:
    return _parse(file, stop_before_pixels=True).get("ICCProfile")


def read_patient(file: IO[bytes]) -> str:
    return str(_parse(file, stop_before_pixels=True).get("PatientID") or "").strip()


def read(file: IO[bytes]) -> Samples:
    data = _parse(file, stop_before_pixels=False)
    values = _stored_values(data)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        values = _pydicom().pixels.apply_color_lut(values[..., 0], data)[..., :3]
        # Some files declare entries of 8 bits, and store each in 16.
        bits = 8 if values.max() < 256 and data.RedPaletteColorLookupTableDescriptor[2] == 8 else 16
        return Samples(values, 0, 2**bits - 1)
    low, high = 0, 1
    if values.dtype.kind != "f":
        low = -(2 ** (data.BitsStored - 1)) if data.PixelRepresentation else 0
        high = low + 2**data.BitsStored - 1
    if data.PhotometricInterpretation not in _GREY:
        return Samples(values, low, high)
    modality = _functional_group(data, "PixelValueTransformationSequence")
    if tables := modality.get("ModalityLUTSequence"):
        values = _look_up(tables[0], values, low < 0)
        low, high = 0, 2 ** tables[0].LUTDescriptor[2] - 1
    else:
        slope, offset = _number(modality, "RescaleSlope", 1), _number(modality, "RescaleIntercept")
        if (slope, offset) != (1, 0):
            values = values.astype(np.float64) * slope + offset
            low, high = sorted((low * slope + offset, high * slope + offset))
    # A MONOCHROME1 file may also say INVERSE, which describes the same inversion.
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    inverted |= data.get("PresentationLUTShape") == "INVERSE"
    window = _window(_functional_group(data, "FrameVOILUTSequence"), is_signed=low < 0)
    return Samples(values, low, high, inverted, window=window, clips=True)


def _pydicom() -> ModuleType:
    return samples.import_decoder("pydicom", extra="dicom")


def _parse(file: IO[bytes], *, stop_before_pixels: bool) -> Any:
    """The file's data set, if it describes one picture of a size that may be read."""
    pydicom = _pydicom()
    _require_bounded_inflation(file)
    file.seek(0)
    data = pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    if not (data.get("Rows") and data.get("Columns")):
        kind = getattr(data.get("SOPClassUID"), "name", "of no known kind")
        raise UnreadableImage(f"it is a DICOM file ({kind}) without an image. Remove it.")
    if (frames := int(data.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(
            f"it is a multi-frame DICOM file, with {frames:,} frames. "
            "Save each frame that you need as a file of its own."
        )
    if data.Rows * data.Columns > samples.MAX_PIXELS:
        raise samples.too_large()
    if data.PhotometricInterpretation not in _GREY + _COLOUR or data.SamplesPerPixel not in (1, 3):
        raise UnreadableImage(
            f"its colours are stored as {data.PhotometricInterpretation} in "
            f"{data.SamplesPerPixel} bands, which is not read. Save it as grey or RGB."
        )
    if not data.file_meta.get("TransferSyntaxUID"):
        is_implicit, is_little_endian = data.original_encoding
        variant = "" if is_implicit else ".1" if is_little_endian else ".2"
        data.file_meta.TransferSyntaxUID = pydicom.uid.UID(f"1.2.840.10008.1.2{variant}")
    return data


def _require_bounded_inflation(file: IO[bytes]) -> None:
    """Measures a deflated file piece by piece, since pydicom inflates it whole."""
    pydicom = _pydicom()
    file.seek(0)
    pydicom.filereader.read_preamble(file, force=True)
    meta = pydicom.filereader.read_dataset(
        file, False, True, stop_when=lambda tag, *_: tag.group != 2
    )
    if meta.get("TransferSyntaxUID") == pydicom.uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (piece := file.read(2**14)):
            size += len(inflater.decompress(piece))
            if size > _MAX_INFLATED_BYTES:
                raise samples.too_large()


def _stored_values(data: Any) -> Real[np.ndarray, "height width channels"]:
    """The samples, with colour as RGB, and without whatever lies in the unused bits."""
    pydicom, syntax = _pydicom(), data.file_meta.TransferSyntaxUID
    uid = pydicom.uid
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        values = np.atleast_3d(pydicom.pixels.pixel_array(data, index=0))
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    imagecodecs = samples.import_decoder("imagecodecs", extra="dicom")
    frame = next(pydicom.encaps.generate_frames(data.PixelData, number_of_frames=1))
    is_ybr = data.PhotometricInterpretation.startswith("YBR_FULL")
    if syntax in uid.JPEGTransferSyntaxes:
        # Naming one colour space twice keeps the decoder from guessing, and from converting.
        space = "RGB" if data.SamplesPerPixel == 3 else None
        decode = functools.partial(imagecodecs.jpeg8_decode, colorspace=space, outcolorspace=space)
        is_ybr = space is not None and _is_ycbcr(frame, default=is_ybr)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        decode = imagecodecs.jpegls_decode
    elif syntax in uid.JPEG2000TransferSyntaxes:
        decode = imagecodecs.jpeg2k_decode
    else:
        raise UnreadableImage(
            f"its transfer syntax, {syntax.name}, is not read. Save it uncompressed."
        )
    # libjpeg would fill in what is missing. One byte of padding may follow the end marker.
    if b"\xff\xd9" not in frame[-16:]:
        raise ValueError("its pixels are truncated")
    values = _decode_frame(decode, frame, (data.Rows, data.Columns, data.SamplesPerPixel))
    unused = max(8 * values.itemsize - data.BitsStored, 0)
    values = values.view(f"{'i' if data.PixelRepresentation else 'u'}{values.itemsize}")
    values = values << unused >> unused
    if is_ybr:
        return pydicom.pixels.convert_color_space(values, "YBR_FULL", "RGB")
    return values


def _is_ycbcr(frame: bytes, *, default: bool) -> bool:
    """What a lossy JPEG stream says of its own colours, which counts for more than the header."""
    position, found = 2, default
    while frame[position : position + 1] == b"\xff" and (marker := frame[position + 1]) != 0xDA:
        segment = frame[position + 4 : position + 2 + int.from_bytes(frame[position + 2 :][:2])]
        if marker == 0xE0 and segment.startswith(b"JFIF"):
            found = True
        elif marker == 0xEE and segment.startswith(b"Adobe"):
            found = segment[11:12] == b"\1"
        elif marker == 0xC3:  # Lossless encoders write JFIF whatever they hold.
            return default
        elif marker in (0xC0, 0xC1, 0xC2) and segment[6::3].upper() == b"RGB":
            return False
        position += 4 + len(segment)
    return found


def _decode_frame(decode: Callable, frame: bytes, shape: tuple[int, int, int]) -> np.ndarray:
    """Decodes into a buffer, which a frame that is larger than its header says does not fit."""
    values = decode(frame, out=bytearray(4 * shape[0] * shape[1] * shape[2]))
    values = np.atleast_3d(values)
    if values.shape == (shape[2], *shape[:2]) != shape:
        values = np.moveaxis(values, 0, -1)
    if values.shape != shape:
        raise ValueError(f"its pixels have the shape {values.shape}, but its header says {shape}")
    return values


def _functional_group(data: Any, name: str) -> Any:
    """The part of an enhanced file that holds the group `name`. Other files have it at the top."""
    for holder in "PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence":
        if data.get(holder) and (group := data.get(holder)[0].get(name)):
            return group[0]
    return data


def _number(data: Any, name: str, default: float = 0) -> float:
    """The first value of an element that may be missing, empty, or have several."""
    value = data.get(name)
    return default if value in (None, "") else float(np.ravel(value)[0])


def _window(
    data: Any, *, is_signed: bool
) -> Callable[[np.ndarray], Float[np.ndarray, "..."]] | None:
    """The file's first VOI table, or else its first window, as a function to 0 to 1."""
    if (tables := data.get("VOILUTSequence")) and tables[0].get("LUTData"):
        white = 2 ** tables[0].LUTDescriptor[2] - 1
        return lambda values: _look_up(tables[0], values, is_signed) / white
    centre, width = _number(data, "WindowCenter"), _number(data, "WindowWidth")
    if width <= 0:
        return None
    function = data.get("VOILUTFunction")
    if function == "SIGMOID":
        return lambda values: 0.5 + np.tanh(2 * (values - centre) / width) / 2
    if function != "LINEAR_EXACT":
        centre, width = centre - 0.5, width - 1
    return lambda values: 0.5 + (values - centre) / width if width > 0 else 1.0 * (values > centre)


def _look_up(
    table: Any, values: Real[np.ndarray, "*shape"], is_signed: bool
) -> Real[np.ndarray, "*shape"]:
    """Applies a table. pydicom's functions wrap the index around in one that has 8-bit entries."""
    count, first, _ = table.LUTDescriptor
    # The first value is signed if the inputs can be (PS3.3 C.11.2.1.1), which implicit VR hides.
    count, first = count % 2**16, first - 2**16 if is_signed and first >= 2**15 else first
    entries = table.LUTData
    if isinstance(entries, bytes):
        size = 2 if len(entries) >= 2 * (count or 2**16) else 1
        order = ">" if table.original_encoding[1] is False else "<"
        entries = np.frombuffer(entries, f"{order}u{size}")
    indices = (values.astype(np.float64).round() - first).astype(np.int64)
    return np.asarray(entries).reshape(-1)[: count or None].take(indices, mode="clip")
