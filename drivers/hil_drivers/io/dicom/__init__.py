"""DICOM parsing: element values, images and RT Plans."""
