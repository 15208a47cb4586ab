"""Export the planes of `liver-hifu-3d` to an .npz, and score a run and `hil.track` on that file.

python benchmarks/recorded_planes.py
"""

from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hil
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.sources.base import build_source

SEEDS, FRAME_COUNT = range(1, 6), 600


def export_phantom(seed, directory):
    """Write cine.npz and track.csv for `seed` to `directory`.

    Return the true positions, and the target's point on the first frame.
    """
    overrides = {"seed": seed, "scanner.slice_tracking": False, "duration_s": 60}
    source = build_source(load_scenario("liver-hifu-3d", overrides))
    frames = [source.read_frame(a) for a in islice(source.scanner.iter_acquisitions(), FRAME_COUNT)]
    truth_mm = np.array([source.ground_truth.compute_target_mm(f.acquired_ns) for f in frames])
    np.savez(
        directory / "cine.npz",
        frames=np.abs([frame.image for frame in frames]).reshape(-1, 2, *frames[0].image.shape),
        times_s=np.reshape([frame.acquired_ns / 1e9 for frame in frames], (-1, 2)),
        pixel_mm=frames[0].geometry.pixel_mm,
        thickness_mm=frames[0].geometry.thickness_mm,
        origin_mm=[geometry.origin_mm for geometry in source.scanner.geometries],
        axes=[geometry.axes for geometry in source.scanner.geometries],
    )
    rows = [[f.slice, f.index // 2, *f.geometry.to_pixel(truth_mm[f.index])] for f in frames]
    header = "slice,frame,row_px,col_px"
    np.savetxt(directory / "track.csv", rows, "%g", ",", header=header, comments="")
    return truth_mm, rows[0][2:]


def main():
    print("seed  run_mm_rms  duty_cycle  track_mm_rms")
    for seed in SEEDS:
        with TemporaryDirectory() as name:
            truth_mm, point_px = export_phantom(seed, directory := Path(name))
            cine, reference = directory / "cine.npz", directory / "track.csv"
            settings = {"scanner.file": cine, "reference.file": reference, "target.slice": 0}
            run = hil.run("recorded-hifu", settings, out=directory / "run", report=False).metrics
            tracks = hil.track(
                cine, [point_px], target_slice=0, animation=False, out=directory / "track"
            )
        errors_mm = tracks.positions_mm - truth_mm
        errors_mm[:, 0] -= errors_mm[0, 0]  # a point on the sagittal plane has that plane's x
        track_mm = np.sqrt(np.mean(np.sum(errors_mm[~tracks.is_hindsight] ** 2, axis=1)))
        print(f"{seed:4}  {run['error_mm_rms']:10.2f}  {run['duty_cycle']:10.3f}  {track_mm:12.2f}")


if __name__ == "__main__":
    main()
