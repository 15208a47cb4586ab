"""Write the motion field and the temperature map of each frame to an HDF5 file."""

from collections.abc import Mapping
from io import BytesIO
from typing import BinaryIO

import numpy as np

from hil_drivers.core.arrays import AnyArray
from hil_drivers.io.cine.reader import Cine

HDF5_METADATA_BYTES = 16_384  # enough to keep all metadata ahead of the frames


class FieldWriter:
    """Lays out `file` as HDF5 for `cine`, with `flow_px` and, if `has_temperature`, `rise_c`.

    HDF5 crashes if its file cannot grow, so it only builds the header, in memory. The datasets are
    contiguous float32 arrays, which are written to `file` directly.
    """

    def __init__(self, file: BinaryIO, cine: Cine, has_temperature: bool) -> None:
        import h5py

        shapes = {"flow_px": (len(cine.frames), 2, *cine.frames.shape[1:])}
        shapes |= {"rise_c": cine.frames.shape} if has_temperature else {}
        layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(header := BytesIO(), "w", meta_block_size=HDF5_METADATA_BYTES) as root:
            root["times_s"], root["pixel_mm"] = cine.times_s, cine.pixel_mm
            offsets = {
                name: root.create_dataset(
                    name, shape, np.float32, dcpl=layout, fill_time="never"
                ).id.get_offset()
                for name, shape in shapes.items()
            }
            file_size = root.id.get_filesize()
        file.write(header.getvalue())
        file.truncate(file_size)
        self._file, self._offsets, self._shapes = file, offsets, shapes

    def write_frame(self, index: int, arrays: Mapping[str, AnyArray]) -> None:
        """Write `arrays`, by dataset name, as the frame `index`."""
        for name, values in arrays.items():
            content = np.broadcast_to(values, self._shapes[name][1:]).astype(np.float32).tobytes()
            self._file.seek(self._offsets[name] + index * len(content))
            self._file.write(content)
