import io

import numpy as np
import pytest
from dicom_files import PATIENT, item, scan
from PIL import Image
from pydicom import dcmread
from pydicom.data import get_testdata_file
from pydicom.pixels import apply_modality_lut, apply_windowing, get_decoder
from pydicom.uid import HTJ2K, MPEG2MPML, ImplicitVRLittleEndian, JPEGLSLossless, RLELossless

from nucfl.data.findings import UnusableImageError
from nucfl.data.images.dicom import Display, decode_dicom

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
CT = {"RescaleSlope": 2, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}


def content(made):
    file = io.BytesIO()
    made.save_as(file, enforce_file_format=True)
    return file.getvalue()


def shown(made):
    return np.asarray(decode_dicom(content(made))).astype(int)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_rescaling_and_the_window_agree_with_pydicom(function):
    made = scan(RAMP, bits=12, VOILUTFunction=function, **CT)
    windowed = apply_windowing(apply_modality_lut(RAMP, made), made)
    assert np.abs(shown(made) - (windowed + 1024) / (2 * 4095) * 255).max() <= 0.501


def test_the_first_of_several_windows_is_used():
    hounsfield = np.array([[-1000, -160, 40, 239, 3000]], np.int16)
    made = scan(hounsfield, WindowCenter=[40, -600], WindowWidth=[400, 1500])
    assert shown(made).tolist() == [[0, 0, 128, 255, 255]]


@pytest.mark.parametrize("fields", [{}, {"PresentationLUTShape": "INVERSE"}])
def test_monochrome1_is_inverted_once(fields):
    inverse = shown(scan(RAMP, "MONOCHROME1", **CT, **fields))
    assert np.abs(inverse + shown(scan(RAMP, **CT)) - 255).max() <= 1


def test_with_no_window_the_range_of_the_scan_is_shown_without_its_padding():
    made = scan(np.array([[-2000, 0, 20, 100]], np.int16), WindowCenter="", WindowWidth="")
    made.add_new("PixelPaddingValue", "SS", -2000)
    assert shown(made).tolist() == [[0, 0, 51, 255]]


def test_a_lookup_table_comes_before_the_window():
    table = item()
    table.add_new("LUTDescriptor", "US", [1024, 100, 8])
    table.add_new("LUTData", "OW", (np.arange(1024) // 4).astype("<u2").tobytes())
    pixels = np.array([[0, 104, 900, 4000]], np.uint16)
    made = scan(pixels, VOILUTSequence=[table], WindowCenter=1, WindowWidth=2)
    assert shown(made).tolist() == [[0, 1, 200, 255]]


def test_other_encodings_of_one_scan_look_the_same():
    shared = item(
        PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-1024)],
        FrameVOILUTSequence=[item(WindowCenter=40, WindowWidth=400)],
    )
    enhanced = scan(RAMP, SharedFunctionalGroupsSequence=[shared], NumberOfFrames=1)
    compressed, bare, file = scan(RAMP, **CT), scan(RAMP, **CT), io.BytesIO()
    compressed.compress(RLELossless)
    del bare.file_meta
    bare.save_as(file, implicit_vr=ImplicitVRLittleEndian.is_implicit_VR)
    expected = shown(scan(RAMP, **CT))
    for found in (shown(enhanced), shown(compressed), decode_dicom(file.getvalue())):
        np.testing.assert_array_equal(found, expected)


def test_colour_stays_and_oblong_pixels_become_square():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    np.testing.assert_array_equal(shown(scan(pixels, "RGB")), pixels)
    assert shown(scan(pixels, "RGB", PixelSpacing=[0.2, 0.1])).shape == (8, 6, 3)


def test_an_unusable_file_is_explained_without_its_header():
    report = scan(RAMP)
    del report.PixelData, report.Rows
    for file, cause in [
        (content(scan(np.stack([RAMP, RAMP]))), "several frames"),
        (content(report), "holds no image"),
        (content(scan(RAMP))[:-999], "damaged"),
        (b"not a scan", "damaged"),
    ]:
        with pytest.raises(UnusableImageError, match=cause) as refusal:
            decode_dicom(file)
        assert PATIENT not in str(refusal.value)


@pytest.mark.parametrize(("declared", "held"), [(16, 12), (16, 8), (12, 16), (12, 12)])
def test_a_voi_table_is_scaled_by_the_bits_that_it_holds(declared, held):
    table = item()
    table.add_new("LUTDescriptor", "US", [4096, 0, declared])
    table.add_new("LUTData", "OW", np.linspace(0, 2**held - 1, 4096).astype("<u2").tobytes())
    made = scan(RAMP, bits=12, VOILUTSequence=[table])
    assert np.abs(shown(made) - RAMP / 4095 * 255).max() <= 1
    trusting = np.asarray(decode_dicom(content(made), Display(trusts_table=True)))
    assert trusting.max() == min(255, round(255 * (2**held - 1) / (2**declared - 1)))


def test_the_limit_on_pixels_is_tested_before_decoding(monkeypatch):
    made = scan(RAMP)
    made.Rows = made.Columns = 14_080  # its pixels are missing, so decoding would call it damaged
    with pytest.raises(UnusableImageError, match="over 178 million pixels"):
        shown(made)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", RAMP.size)
    with pytest.raises(UnusableImageError, match="million pixels"):
        shown(scan(RAMP, PixelSpacing=[9, 1]))


@pytest.mark.parametrize("bits", [7, 12])
def test_the_extra_reads_jpeg_ls(bits):
    pixels = (RAMP >> 12 - bits).astype(np.uint8 if bits < 8 else np.uint16)
    made = scan(pixels, bits=bits)
    made.compress(JPEGLSLossless)
    np.testing.assert_array_equal(shown(made), shown(scan(pixels, bits=bits)))


@pytest.mark.parametrize(
    ("syntax", "advice"),
    [
        (None, "pylibjpeg-libjpeg, of which the second is under the GPL"),
        (JPEGLSLossless, "for pyjpegls"),
        (HTJ2K, "pylibjpeg-openjpeg"),
        (MPEG2MPML, "export it uncompressed"),
    ],
)
def test_a_missing_decoder_is_named(syntax, advice, monkeypatch):
    made = dcmread(get_testdata_file("JPGExtended.dcm"))  # it has 12 bits
    made.file_meta.TransferSyntaxUID = syntax = syntax or made.file_meta.TransferSyntaxUID
    if syntax != MPEG2MPML:
        monkeypatch.setattr(get_decoder(syntax), "_available", {})
    with pytest.raises(UnusableImageError, match=advice):
        shown(made)
