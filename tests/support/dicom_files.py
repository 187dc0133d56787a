"""DICOM files made up for tests."""

import numpy as np
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage

PATIENT = "Quimby^Wilhelmina"


def item(**fields):
    made = Dataset()
    made.update(fields)
    return made


def scan(pixels, interpretation="MONOCHROME2", bits=None, **fields):
    pixels = np.asarray(pixels)
    made = item(PatientName=PATIENT, SOPClassUID=SecondaryCaptureImageStorage, **fields)
    made.file_meta = FileMetaDataset()
    made.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    made.set_pixel_data(pixels, interpretation, bits or 8 * pixels.itemsize)
    return made


def save(made, path):
    made.save_as(path, enforce_file_format=True)
    return path
