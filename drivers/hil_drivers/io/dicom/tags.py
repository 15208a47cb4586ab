"""Read and validate the values of DICOM elements. An absent or empty value is returned as None."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement, convert_raw_data_element

from hil_drivers.core.arrays import FloatArray

UNDEFINED_LENGTH = 0xFFFFFFFF
TagSource = Dataset | Mapping[str, Any]


class DicomTagError(ValueError):
    """A DICOM element is invalid. The message names its tag and never quotes the file."""


def read_raw_value(dataset: Dataset, keyword: str) -> Any:
    """Return the value of `keyword` in `dataset`, for elements that need no character set.

    Parsing is cached, because most values repeat from image to image.
    """
    raw = dataset.get_item(keyword_dict[keyword], keep_deferred=True)
    if isinstance(raw, RawDataElement) and raw.value:
        return _parse_element(raw._replace(value_tell=0))
    return None if raw is None else dataset.get(keyword)


@lru_cache
def _parse_element(raw: RawDataElement) -> Any:
    return convert_raw_data_element(raw).value


def read_numbers(dataset: TagSource, keyword: str, count: int) -> FloatArray | None:
    """Return the `count` finite numbers of `keyword` in `dataset`, or raise `DicomTagError`."""
    try:
        if (value := dataset.get(keyword)) in (None, ""):
            return None
        values = np.array(value, np.float64, ndmin=1)
    except OverflowError, TypeError, ValueError:
        raise DicomTagError(f"{keyword} is not a number") from None
    if len(values) != count:
        raise DicomTagError(f"{keyword} has {len(values)} value(s) where {count} are expected")
    if not np.isfinite(values).all():
        raise DicomTagError(f"{keyword} is not finite")
    return values


def read_float(dataset: TagSource, keyword: str) -> float | None:
    """Return the single finite number of `keyword` in `dataset`."""
    return None if (values := read_numbers(dataset, keyword, 1)) is None else float(values[0])


def read_integer(dataset: TagSource, keyword: str) -> int | None:
    """Return the single number of `keyword` in `dataset`, truncated to an integer."""
    return None if (value := read_float(dataset, keyword)) is None else int(value)
