import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eqtrain import EqtrainWarning, InputError
from eqtrain._base.stored_runs import begun_before_0_3
from eqtrain.data import commands, find_images, open_images, read_image
from eqtrain.data.formats import dicom
from tests.data.container_files import write_tar

pydicom = pytest.importorskip("pydicom")
imagecodecs = pytest.importorskip("imagecodecs")
uid = pydicom.uid

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
# The files that come with pydicom. Its `get_testdata_file` might download others.
SHIPPED = Path(pydicom.__file__).parent / "data" / "test_files"


def item(**elements):
    data = pydicom.Dataset()
    data.update(elements)
    return data


def scan(stored=RAMP, photometric="MONOCHROME2", bits=12, **elements):
    data = item(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    data.set_pixel_data(stored, photometric, bits)
    data.update(elements)
    return data


def compressed(data, syntax, frame):
    data.file_meta.TransferSyntaxUID = syntax
    data.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    data["PixelData"].VR = "OB"
    return data


def table(entries, first, bits):
    data = item()
    data.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    data.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return data


def save(data, path):
    data.save_as(path, enforce_file_format=True)
    return path


@pytest.fixture
def shown(tmp_path):
    """Writes a data set, and reads it on a scale of 0 to 1."""

    def read(data, **options):
        image = read_image(save(data, tmp_path / "a.dcm"), None, dtype=np.uint16, **options)
        return image.squeeze() / 65535

    return read


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_bits_stored_sign_and_sense(shown):
    assert_close(shown(scan()), RAMP / 4095)
    assert_close(shown(scan(RAMP.astype(np.int16) - 2048)), RAMP / 4095)
    assert_close(shown(scan(PixelData=(RAMP | 0x8000).tobytes())), RAMP / 4095)
    for shape in {}, {"PresentationLUTShape": "INVERSE"}:
        assert_close(shown(scan(photometric="MONOCHROME1", **shape)), 1 - RAMP / 4095)


@pytest.mark.parametrize("width", [1, 400])
@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_window_follows_the_rescale_as_in_pydicom(function, width, shown):
    rescale = {"RescaleSlope": 0.5, "RescaleIntercept": -1024}
    window = {"WindowCenter": [40, 600], "WindowWidth": [width, 9], "VOILUTFunction": function}
    data = scan(**rescale, **window)
    with np.errstate(over="ignore"):
        expected = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(RAMP, data), data)
    expected = (expected + 1024) / (4095 / 2)
    assert_close(shown(data), expected)
    assert_close(shown(scan(photometric="MONOCHROME1", **rescale, **window)), 1 - expected)
    groups = item(
        PixelValueTransformationSequence=[item(**rescale)], FrameVOILUTSequence=[item(**window)]
    )
    assert_close(shown(scan(SharedFunctionalGroupsSequence=[groups])), expected)


def test_pixel_range_is_a_window_in_rescaled_units(shown):
    data = scan(RescaleSlope=1, RescaleIntercept=-1024, WindowCenter=0, WindowWidth=10)
    assert_close(shown(data, pixel_range=(-1000, 400)), ((RAMP - 24.0) / 1400).clip(0, 1))


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_tables(bits, shown):
    entries = (np.linspace(0, 1, 1000) ** 2 * (2**bits - 1)).round()
    expected = entries[(RAMP.astype(int) - 100).clip(0, 999)] / (2**bits - 1)
    tables = [table(entries, 100, bits)]
    assert_close(shown(scan(VOILUTSequence=tables, WindowCenter=5, WindowWidth=9)), expected)
    assert_close(shown(scan(ModalityLUTSequence=tables)), expected)


@pytest.mark.parametrize("signed", [False, True])
def test_compressed_pixels(signed, shown):
    stored = RAMP.astype(np.int16) - 2048 if signed else RAMP
    bare = stored.view(np.uint16) & 0xFFF
    frames = {
        uid.JPEGLosslessSV1: imagecodecs.jpeg8_encode(bare, lossless=True, bitspersample=12),
        uid.JPEGLSLossless: imagecodecs.jpegls_encode(bare),
        uid.JPEG2000Lossless: imagecodecs.jpeg2k_encode(
            stored, codecformat="j2k", bitspersample=12
        ),
        uid.HTJ2KLossless: imagecodecs.htj2k_encode(stored, reversible=True),
    }
    for syntax, frame in frames.items():
        assert_close(shown(compressed(scan(stored), syntax, frame)), RAMP / 4095)
        with pytest.raises(InputError, match=r"a\.dcm"):
            shown(compressed(scan(stored), syntax, frame[: len(frame) // 2]))
        with pytest.raises(InputError, match=r"a\.dcm"):  # The frame is larger than declared.
            shown(compressed(scan(stored[:4, :4].copy()), syntax, frame))


def test_lossy_jpeg_of_12_bits(shown):
    frame = imagecodecs.jpeg8_encode(RAMP, level=100, bitspersample=12)
    image = shown(compressed(scan(), uid.JPEGExtended12Bit, frame))
    np.testing.assert_allclose(image, RAMP / 4095, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"]
)
def test_one_real_scan_in_every_syntax(name):
    image = read_image(SHIPPED / f"MR_small_{name}.dcm")
    np.testing.assert_array_equal(image, read_image(SHIPPED / "MR_small.dcm"))


@pytest.mark.parametrize(
    "name", ["SC_rgb_dcmtk_+eb+cr", "SC_rgb_dcmtk_+eb+cy+s2", "SC_rgb_rle", "examples_jpeg2k"]
)
def test_colour_is_that_of_pydicom(name):
    path = SHIPPED / f"{name}.dcm"
    np.testing.assert_allclose(
        read_image(path).astype(int), pydicom.pixels.pixel_array(path), atol=1
    )


def test_a_palette_is_applied():
    data = pydicom.dcmread(path := SHIPPED / "examples_palette.dcm")
    expected = pydicom.pixels.apply_color_lut(data.pixel_array, data)
    np.testing.assert_array_equal(read_image(path, dtype=np.uint16), expected)


def test_refusals_give_their_reason(shown, monkeypatch):
    for data, cause in [
        (scan(np.stack([RAMP] * 3)), "multi-frame.*3 frames"),
        (scan(Rows=20_000, Columns=20_000), "160,000,000"),
        (compressed(scan(), uid.MPEG2MPML, b"00"), "MPEG2"),
    ]:
        with pytest.raises(InputError, match=rf"a\.dcm: .*{cause}"):
            shown(data)
    with pytest.raises(InputError, match=r"RT Plan Storage.*without an image"):
        read_image(SHIPPED / "rtplan.dcm")
    assert read_image(SHIPPED / "image_dfl.dcm").shape == (512, 512, 3)
    monkeypatch.setattr(dicom, "_MAX_INFLATED_BYTES", 1000)
    with pytest.raises(InputError, match="too large"):
        read_image(SHIPPED / "image_dfl.dcm")


def test_a_file_without_preamble(tmp_path):
    data = scan()
    del data.file_meta
    data.save_as(tmp_path / "a.dcm", implicit_vr=True)
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.dcm", 1)[..., 0], (RAMP / 4095 * 255).round()
    )


def test_folders_and_tables(tmp_path):
    for name in "1.2.840.5", "IM0001", "a.DCM", "DICOMDIR":
        save(scan(), tmp_path / name)
    assert find_images(tmp_path) == ["1.2.840.5", "IM0001", "a.DCM"]
    (tmp_path / "ages.csv").write_text("id,age\na,31\nIM0001,58\n")
    source = open_images(tmp_path / "ages.csv", image_column="id", target_column="age").train
    assert source.targets.tolist() == [31, 58] and source[1]["image"].shape == (64, 64, 1)


@pytest.mark.parametrize("kind", ["folder", "table", "tar"])
def test_the_patient_in_the_header_is_the_group(kind, tmp_path):
    for n, patient in enumerate(["Ada", "Bo", "Ada", ""]):
        save(scan(np.roll(RAMP, n), PatientID=patient), tmp_path / f"{n}.dcm")
    data, files = tmp_path, {x.name: x.read_bytes() for x in sorted(tmp_path.iterdir())}
    if kind == "table":
        (data := tmp_path / "t.csv").write_text("\n".join(["file", *files]))
    elif kind == "tar":
        data = write_tar(tmp_path / "a.tar", files)
    groups = open_images(data).train.groups.tolist()
    assert (groups[:3], len(set(groups))) == (["ada", "bo", "ada"], 3)
    assert open_images(data, group_column="").train.groups is None
    with begun_before_0_3(True):
        assert open_images(data).train.groups is None


def test_one_name_for_all_patients_is_no_group(tmp_path):
    for n, folder in enumerate(["train", "train", "val", "test"]):
        (tmp_path / folder).mkdir(exist_ok=True)
        save(scan(np.roll(RAMP, n), PatientID="Anonymous"), tmp_path / f"{folder}/{n}.dcm")
    assert [(len(x), x.groups) for x in open_images(tmp_path)] == [(2, None), (1, None), (1, None)]


def test_converted_copies_are_not_read_twice(tmp_path):
    save(scan(), tmp_path / "a.dcm")
    Image.new("L", (4, 4)).save(tmp_path / "a.png")
    with pytest.warns(EqtrainWarning, match=r"a\.dcm.*copy"):
        assert find_images(tmp_path) == ["a.png"]
    save(scan(), tmp_path / "b.dcm")
    assert len(find_images(tmp_path)) == 3


def test_a_bare_install_names_the_extra(tmp_path, monkeypatch):
    save(scan(), tmp_path / "a.dcm")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"a\.dcm.*eqtrain\[dicom\]"):
        open_images(tmp_path, replace_unreadable=True)
    Image.new("L", (4, 4)).save(tmp_path / "b.png")
    with pytest.warns(EqtrainWarning, match=r"a\.dcm.*eqtrain\[dicom\]"):
        assert len(open_images(tmp_path).train) == 1


def test_inspect_notices_a_scan_without_a_window(tmp_path, capsys):
    (tmp_path / "a.dcm").write_bytes((SHIPPED / "CT_small.dcm").read_bytes())
    commands.inspect(tmp_path, json=True)
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert "-896 to 1167" in problem and "pixel_range" in problem


def dataset(pixels, colours, bits, syntax):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    data.set_pixel_data(pixels, colours, bits)
    data.file_meta.TransferSyntaxUID = syntax
    return data


@pytest.mark.parametrize("syntax", ["1.2.840.10008.1.2", "1.2.840.10008.1.2.1"])
def test_a_table_starts_below_zero_if_the_rescaled_values_can(syntax, tmp_path):
    stored = np.arange(0, 2048, 128, np.uint16).reshape(4, 4)
    data, table = dataset(stored, "MONOCHROME2", 12, syntax), pydicom.Dataset()
    table.add_new("LUTDescriptor", "SS", [2048, -1024, 16])
    table.add_new("LUTData", "OW", (32 * np.arange(2048)).astype("<u2").tobytes())
    data.RescaleSlope, data.RescaleIntercept, data.VOILUTSequence = 1, -1024, [table]
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm", 1)[..., 0], stored / 8, atol=1)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("starts_with_syntax", [False, True])
def test_a_file_without_a_preamble_is_read_in_either_byte_order(
    order, starts_with_syntax, tmp_path
):
    stored = np.arange(0, 4096, 256, np.uint16).reshape(4, 4)
    data, file = dataset(stored, "MONOCHROME2", 12, "1.2.840.10008.1.2.1"), io.BytesIO()
    data.PixelData = stored.astype(f"{order}u2").tobytes()
    del data.file_meta
    data.save_as(file, implicit_vr=False, little_endian=order == "<")
    syntax = b"\2\0\x10\0UI\x14\0" + b"1.2.840.10008.1.2.%d\0" % (1 if order == "<" else 2)
    (tmp_path / "a.dcm").write_bytes(syntax * starts_with_syntax + file.getvalue())
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm", 1)[..., 0], stored / 16, atol=1)


@pytest.mark.parametrize("header", ["RGB", "YBR_FULL_422"])
@pytest.mark.parametrize("keep_rgb", [False, True])
def test_a_jpeg_stream_says_what_its_colours_are(header, keep_rgb, tmp_path):
    picture = np.full((16, 16, 3), (200, 30, 30), np.uint8)
    Image.fromarray(picture).save(stream := io.BytesIO(), "JPEG", quality=95, keep_rgb=keep_rgb)
    data = dataset(picture, "RGB", 8, pydicom.uid.JPEGBaseline8Bit)
    data.PhotometricInterpretation = header
    data.PixelData = pydicom.encaps.encapsulate([stream.getvalue()])
    data["PixelData"].VR = "OB"
    data.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm"), picture.astype(int), atol=4)
