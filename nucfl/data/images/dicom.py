"""A DICOM image as a viewer first shows it. Only its pixels are returned, never a header field."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nucfl.config.data import PIXELS, ReadOptions
from nucfl.data.findings import UnusableImageError, is_confirmed
from nucfl.errors import Fault, missing_extra

SUFFIXES = {".dcm", ".dicom", ".ima"}
_PREAMBLE, _MAGIC = 128, b"DICM"
_GREY = ("MONOCHROME1", "MONOCHROME2")

Levels = NDArray[np.float64]
Window = Sequence[float] | None  # the values that become black and white
# In data.confirm, this name has a VOI table scaled by the bits that it declares.
VOI_TABLE = "voi_table"


class Display(NamedTuple):
    """All that decides how a file's values become 8 bits, and so what a cache's entry holds."""

    window: Window = None  # in rescaled units. It replaces the file's own
    trusts_table: bool = False

    @classmethod
    def of(cls, options: ReadOptions) -> Self:
        return cls(options.bounds.get(PIXELS), is_confirmed(VOI_TABLE, options))


def is_dicom(content: bytes) -> bool:
    return content[_PREAMBLE : _PREAMBLE + len(_MAGIC)] == _MAGIC


def is_dicom_file(path: Path) -> bool:
    """Archives often name these files by a number or a UID, with no suffix."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    with path.open("rb") as file:
        return is_dicom(file.read(_PREAMBLE + len(_MAGIC)))


def decode_dicom(content: bytes, window: Window = None) -> Image.Image:
    """A picture in mode L or RGB. `window`, in rescaled units, replaces the file's own."""
    with _open(io.BytesIO(content)) as header:
        pixels = _stored_pixels(header)
        if header.PhotometricInterpretation in _GREY:
            levels = _grey_levels(header, pixels, window)
        elif header.PhotometricInterpretation == "PALETTE COLOR":
            from pydicom.pixels import apply_color_lut

            colours = apply_color_lut(pixels, header)[..., :3]
            levels = colours / (255 if colours.max() < 256 else 65535)
        else:
            levels = pixels / (2**header.BitsStored - 1)
        picture = Image.fromarray(np.rint(255 * levels.clip(0, 1)).astype(np.uint8))
        spacing = _frame_item(header, "PixelMeasuresSequence").get("PixelSpacing")
        tall, wide = header.get("PixelAspectRatio") or spacing or (1, 1)
        if tall != wide and wide > 0 and 0.1 < tall / wide < 10:
            height = max(1, round(picture.height * tall / wide))
            picture = picture.resize((picture.width, height), Image.Resampling.BICUBIC)
        return picture


def read_size(path: Path) -> tuple[int, int]:
    with _open(path, stop_before_pixels=True) as header:
        return int(header.Columns), int(header.Rows)


@contextmanager
def _open(file: Path | io.BytesIO, stop_before_pixels: bool = False) -> Iterator[Any]:
    if not find_spec("pydicom"):
        raise missing_extra("Reading DICOM needs pydicom", "dicom", Fault("unreadable"))
    import pydicom

    try:
        # pydicom warns of header values that break the standard, and quotes them.
        with warnings.catch_warnings(action="ignore"):
            yield pydicom.dcmread(file, stop_before_pixels=stop_before_pixels, force=True)
    except UnusableImageError:
        raise
    except Exception as error:  # a damaged header can raise anything
        raise UnusableImageError("is damaged or is not an image") from error


def _stored_pixels(header: Any) -> NDArray[Any]:
    from pydicom.pixels import get_decoder
    from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

    if "Rows" not in header:
        raise UnusableImageError("is damaged, or is a DICOM file that holds no image")
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise UnusableImageError("has several frames: save each as an image of its own")
    # Old files begin at the data set, with no word on how it is encoded.
    if "TransferSyntaxUID" not in header.file_meta:
        implicit = header.original_encoding[0]
        syntax = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        header.file_meta.TransferSyntaxUID = syntax
    syntax = header.file_meta.TransferSyntaxUID
    try:
        return np.asarray(header.pixel_array)
    except RuntimeError as error:
        if syntax.is_compressed and "gdcm" not in get_decoder(syntax).available_plugins:
            raise UnusableImageError(
                f"is compressed as {syntax.name}, and no installed decoder reads it: "
                "run pip install python-gdcm"
            ) from error
        raise


def _frame_item(header: Any, sequence: str) -> Any:
    """Where a group of fields is: enhanced objects nest what the others have at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and header.get(groups)[0].get(sequence):
            return header.get(groups)[0].get(sequence)[0]
    return header


def _grey_levels(header: Any, pixels: NDArray[Any], window: Window) -> Levels:
    """Levels from 0 for black to 1 for white, by the steps of DICOM's part 3, section C.11."""
    modality = _frame_item(header, "PixelValueTransformationSequence")
    if modality.get("ModalityLUTSequence"):
        values = _look_up(pixels, modality.ModalityLUTSequence[0], header)
    else:
        slope, intercept = modality.get("RescaleSlope") or 1, modality.get("RescaleIntercept") or 0
        values = pixels.astype(np.float64) * float(slope) + float(intercept)
    if not np.isfinite(values).all():
        raise UnusableImageError("has pixels that are not finite numbers")

    view = _frame_item(header, "FrameVOILUTSequence")
    centre, width = (_first(view.get(field)) for field in ("WindowCenter", "WindowWidth"))
    if window:
        levels = (values - window[0]) / (window[1] - window[0])
    elif view.get("VOILUTSequence"):
        table = view.VOILUTSequence[0]
        levels = _look_up(values, table, header) / (2 ** table.LUTDescriptor[2] - 1)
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


def _look_up(values: NDArray[Any], table: Any, header: Any) -> Levels:
    # pydicom's own lookups are not used. They hold the index in the entries' type, which wraps in
    # an 8-bit table, and they cannot read entries that are packed one to a byte.
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, "u1" if len(entries) == count else word)
    entries = np.asarray(entries, np.float64)
    found: Levels = entries[(np.rint(values).astype(np.int64) - first).clip(0, len(entries) - 1)]
    return found


def _is_padding(header: Any, pixels: NDArray[Any]) -> NDArray[np.bool_]:
    """The filler outside a scanner's field of view."""
    if (value := header.get("PixelPaddingValue")) is None:
        return np.zeros(pixels.shape, bool)
    limit = header.get("PixelPaddingRangeLimit")
    # Some scanners write a negative value as if it were unsigned.
    low, high = np.sort(np.array([value, value if limit is None else limit]).astype(pixels.dtype))
    padding: NDArray[np.bool_] = (pixels >= low) & (pixels <= high)
    return padding
