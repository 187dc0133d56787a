"""A DICOM image as a viewer first shows it. Only its pixels are returned, never a header field."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.config.data import PIXELS, VOI_TABLE, ReadOptions
from nucfl.data.findings import UnusableImageError, is_confirmed
from nucfl.data.images.contrast import Contrast, measure_contrast, sample
from nucfl.errors import Fault, missing_extra

SUFFIXES = {".dcm", ".dicom", ".ima"}
_PREAMBLE, _MAGIC = 128, b"DICM"
# Old files begin at their first element: one of the lowest of groups 2 and 8, in either byte order,
# and then its type or a short length.
_FIRST_ELEMENT = re.compile(
    rb"(DICM)?([\x02\x08]\0[\0-\x20]\0([A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x20][A-Z]{2})", re.DOTALL
)
_EXTRA = "run pip install '.[dicom]' in nucfl's folder"
_GPL = "run pip install pylibjpeg pylibjpeg-libjpeg, of which the second is under the GPL"
_GREY = ("MONOCHROME1", "MONOCHROME2")

Levels = NDArray[np.float64]
Window = Sequence[float] | None  # the values that become black and white


class Display(NamedTuple):
    """All that decides how a file's values become 8 bits, and so what a cache's entry holds."""

    window: Window = None  # in rescaled units. It replaces the file's own
    trusts_table: bool = False

    @classmethod
    def of(cls, options: ReadOptions) -> Self:
        return cls(options.bounds.get(PIXELS), is_confirmed(VOI_TABLE, options))


def is_dicom(content: bytes) -> bool:
    return content[_PREAMBLE : _PREAMBLE + len(_MAGIC)] == _MAGIC or bool(
        _FIRST_ELEMENT.match(content)
    )


def is_dicom_file(path: Path, is_marked: bool = False) -> bool:
    """Archives often name these files by a number or a UID, with no suffix."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_PREAMBLE + len(_MAGIC))
    return start[_PREAMBLE:] == _MAGIC if is_marked else is_dicom(start)


def check_size(width: int, height: int) -> None:
    """Hold any image to the limit that Pillow has for its own formats."""
    if (limit := 2 * (Image.MAX_IMAGE_PIXELS or 0)) and width * height > limit:
        raise UnusableImageError(f"has over {limit // 10**6} million pixels")


def decode_dicom(content: bytes, display: Display | None = None) -> Image.Image:
    """A picture in mode L or RGB."""
    with _open(content) as header:
        picture = Image.fromarray(_show(header, _stored_pixels(header), display or Display()))
        spacing = _frame_item(header, "PixelMeasuresSequence").get("PixelSpacing")
        tall, wide = header.get("PixelAspectRatio") or spacing or (1, 1)
        if tall != wide and wide > 0 and 0.1 < tall / wide < 10:
            height = max(1, round(picture.height * tall / wide))
            check_size(picture.width, height)
            picture = picture.resize((picture.width, height), Image.Resampling.BICUBIC)
        return picture


def measure_dicom(content: bytes, display: Display) -> Contrast:
    with _open(content) as header:
        pixels = _stored_pixels(header)
        pixels, levels = sample(pixels), sample(_show(header, pixels, display))
        if header.PhotometricInterpretation not in _GREY:
            values = pixels if pixels.shape == levels.shape else levels  # a palette has no order
            return measure_contrast(values, levels)._replace(is_colour=True)
        is_shown = ~(padding := _is_padding(header, pixels)) | padding.all()
        contrast = measure_contrast(_rescale(header, pixels)[is_shown], levels[is_shown])
        tables = _frame_item(header, "FrameVOILUTSequence").get("VOILUTSequence")
        if not tables or display.window or display.trusts_table:
            return contrast
        is_short = _held_bits(tables[0], header) != tables[0].LUTDescriptor[2]
        return contrast._replace(has_short_table=is_short)


def _show(header: Any, pixels: NDArray[Any], display: Display) -> NDArray[np.uint8]:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        from pydicom.pixels import apply_color_lut

        colours = apply_color_lut(pixels, header)[..., :3]
        return _to_bytes(colours / (255 if colours.max() < 256 else 65535))
    # Each value is worked out once, which spares a large scan several copies in float64.
    is_short = pixels.dtype.kind in "iu" and pixels.itemsize <= 2
    values = np.unique(pixels) if is_short else pixels
    if header.PhotometricInterpretation in _GREY:
        levels = _to_bytes(_grey_levels(header, values, display))
    else:
        levels = _to_bytes(values / (2**header.BitsStored - 1))
    if not is_short:
        return levels
    by_value = np.zeros(2**16, np.uint8)  # a negative value counts from its end
    by_value[values] = levels
    return np.asarray(by_value[pixels])


def _to_bytes(levels: Levels) -> NDArray[np.uint8]:
    return np.asarray(np.rint(255 * levels.clip(0, 1)), np.uint8)


def read_size(path: Path) -> tuple[int, int]:
    with _open(path, stop_before_pixels=True) as header:
        return int(header.Columns), int(header.Rows)


@contextmanager
def _open(file: Path | bytes, stop_before_pixels: bool = False) -> Iterator[Any]:
    if not find_spec("pydicom"):
        raise missing_extra("Reading DICOM needs pydicom", "dicom", Fault("unreadable"))
    import pydicom

    try:
        # pydicom warns of header values that break the standard, and quotes them.
        with warnings.catch_warnings(action="ignore"):
            yield pydicom.dcmread(
                _as_source(file), stop_before_pixels=stop_before_pixels, force=True
            )
    except (UnusableImageError, MemoryError):
        raise
    except Exception as error:  # a damaged header can raise anything
        raise UnusableImageError("is damaged or is not an image") from error


def _as_source(file: Path | bytes) -> Path | io.BytesIO:
    """pydicom reads a file with both the preamble and the mark after it, or with neither."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            if opened.read(len(_MAGIC)) != _MAGIC:
                return file
        file = file.read_bytes()
    lacks_preamble = file.startswith(_MAGIC) and not file.startswith(_MAGIC, _PREAMBLE)
    return io.BytesIO(bytes(_PREAMBLE) + file if lacks_preamble else file)


def _stored_pixels(header: Any) -> NDArray[Any]:
    from pydicom.uid import ExplicitVRBigEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

    if "Rows" not in header:
        raise UnusableImageError("is damaged, or is a DICOM file that holds no image")
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise UnusableImageError("has several frames: save each as an image of its own")
    check_size(int(header.Columns), int(header.Rows))
    # Old files begin at the data set, with no word on how it is encoded.
    if "TransferSyntaxUID" not in header.file_meta:
        is_implicit, is_little = header.original_encoding
        syntax = ExplicitVRLittleEndian if is_little else ExplicitVRBigEndian
        syntax = ImplicitVRLittleEndian if is_implicit else syntax
        header.file_meta.TransferSyntaxUID = syntax
    syntax = header.file_meta.TransferSyntaxUID
    try:
        return np.asarray(header.pixel_array)
    except RuntimeError as error:
        # pydicom reports a decoder that ran out of memory as it does any other failure.
        np.empty((4, header.Rows, header.Columns, header.SamplesPerPixel, 2), np.uint8)
        if advice := _name_decoder(syntax, header):
            raise UnusableImageError(f"is compressed as {syntax.name}, {advice}") from error
        raise


def _name_decoder(syntax: Any, header: Any) -> str | None:
    """How to get a decoder that reads the file. None if one is installed, and so it is damaged."""
    from pydicom import uid
    from pydicom.pixels import get_decoder

    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        return "which pydicom cannot decode: export it uncompressed"
    installed = set(decoder.available_plugins)
    if syntax == uid.JPEGExtended12Bit and header.BitsStored > 8:
        able, advice = {"pylibjpeg"}, _GPL
    elif syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1):
        able, advice = {"gdcm", "pylibjpeg"}, "run pip install python-gdcm"
    elif syntax in uid.JPEGLSTransferSyntaxes:
        able, advice = {"pyjpegls", "pylibjpeg"}, f"{_EXTRA}, for pyjpegls"
    elif syntax in uid.JPEG2000TransferSyntaxes:
        able, advice = {"pylibjpeg"}, f"{_EXTRA}, for pylibjpeg and pylibjpeg-openjpeg"
    else:
        return None
    return None if able & installed else f"and no installed decoder reads it: {advice}"


def _frame_item(header: Any, sequence: str) -> Any:
    """Where a group of fields is: enhanced objects nest what the others have at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and header.get(groups)[0].get(sequence):
            return header.get(groups)[0].get(sequence)[0]
    return header


def _rescale(header: Any, pixels: NDArray[Any]) -> Levels:
    modality = _frame_item(header, "PixelValueTransformationSequence")
    if modality.get("ModalityLUTSequence"):
        values = _look_up(pixels, modality.ModalityLUTSequence[0], header)
    else:
        slope, intercept = modality.get("RescaleSlope") or 1, modality.get("RescaleIntercept") or 0
        values = pixels.astype(np.float64) * float(slope) + float(intercept)
    if not np.isfinite(values).all():
        raise UnusableImageError("has pixels that are not finite numbers")
    return values


def _grey_levels(header: Any, pixels: NDArray[Any], display: Display) -> Levels:
    """Levels from 0 for black to 1 for white, by the steps of DICOM's part 3, section C.11."""
    values, window = _rescale(header, pixels), display.window
    view = _frame_item(header, "FrameVOILUTSequence")
    centre, width = (_first(view.get(field)) for field in ("WindowCenter", "WindowWidth"))
    if window:
        levels = (values - window[0]) / (window[1] - window[0])
    elif view.get("VOILUTSequence"):
        table = view.VOILUTSequence[0]
        bits = table.LUTDescriptor[2] if display.trusts_table else _held_bits(table, header)
        levels = _look_up(values, table, header) / (2**bits - 1)
    elif centre is not None and width is not None and width > 0:
        levels = _window(values, centre, width, view.get("VOILUTFunction"))
    else:
        padding = _is_padding(header, pixels)
        shown = values if padding.all() else values[~padding]
        levels = (values - shown.min()) / (np.ptp(shown) or 1)
    # A MONOCHROME1 file may state INVERSE too, and means the same one inversion by it.
    inverse = header.get("PresentationLUTShape") == "INVERSE"
    return 1 - levels if inverse or header.PhotometricInterpretation == "MONOCHROME1" else levels


def _first(value: Any) -> float | None:
    """A file may suggest several windows. Viewers open with the first."""
    return None if value in (None, "") else float(np.ravel(value)[0])


def _window(values: Levels, centre: float, width: float, function: str | None) -> Levels:
    from pydicom import Dataset
    from pydicom.pixels import apply_windowing

    # pydicom scales its result to the range of the stored bits, so one bit gives 0 to 1.
    view = Dataset()
    view.PhotometricInterpretation, view.BitsStored, view.PixelRepresentation = _GREY[1], 1, 0
    view.WindowCenter, view.WindowWidth = centre, width
    # The standard's LINEAR takes no width under 1, but files of rescaled values have them.
    linear = "LINEAR_EXACT" if function == "LINEAR_EXACT" or width < 1 else "LINEAR"
    view.VOILUTFunction = function if function == "SIGMOID" else linear
    return np.asarray(apply_windowing(values, view))


def _entries(table: Any, header: Any) -> NDArray[np.uint16]:
    """Some files pack a table of 8 bits one entry to a byte, which pydicom cannot read."""
    entries = table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, "u1" if len(entries) == table.LUTDescriptor[0] else word)
    return np.ravel(entries).astype(np.uint16)


def _held_bits(table: Any, header: Any) -> int:
    """A table may stop short of white, but not at a quarter of it. Nor can it go past it."""
    held, declared = int(_entries(table, header).max()).bit_length(), table.LUTDescriptor[2]
    return int(declared if held in (0, declared - 1) else held)


def _look_up(values: NDArray[Any], table: Any, header: Any) -> Levels:
    from pydicom import Dataset
    from pydicom.pixels import apply_modality_lut

    # This serves for a VOI table too. apply_voi holds the index in the entries' type, which wraps
    # in a table of 8 bits.
    entries, item, holder = _entries(table, header), Dataset(), Dataset()
    item.add_new("LUTDescriptor", "SL", [len(entries), table.LUTDescriptor[1], 16])
    item.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    holder.ModalityLUTSequence = [item]
    holder.set_original_encoding(False, True)
    return np.asarray(apply_modality_lut(np.rint(values).astype(np.int64), holder), np.float64)


def _is_padding(header: Any, pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """The filler outside a scanner's field of view."""
    if (value := header.get("PixelPaddingValue")) is None:
        return np.zeros(pixels.shape, bool)
    limit = header.get("PixelPaddingRangeLimit")
    # Some scanners write a negative value as if it were unsigned.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(pixels.dtype))
    padding: NDArray[np.bool_] = (pixels >= low) & (pixels <= high)
    return padding
