"""Measure the processor time and peak memory of commands on a large input and on a tenth of it.

python benchmarks/large.py [WORD]    # only inputs with WORD in their label; needs 3 GB in TMPDIR
"""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import get_peak_memory_mb, print_header, print_row

import hil

HIL_COMMAND = [sys.executable, "-c", "import sys, hil.cli.app; sys.exit(hil.cli.app.main())"]
FRAME_RATE_HZ, SAMPLE_RATE_HZ, BREATHING_PERIOD_S = 10, 50, 4
INSPECT_COMMAND, TRACK_COMMAND = "inspect {}", "track {} --point 60,60 --no-animation"
RUN_COMMAND = (
    "run recorded-hifu --set scanner.file={0} --set reference.file={0}.csv"
    " --set scanner.orientation=sagittal"
)


def compute_shifts_px(frame_count, size_px):
    """Return the (row, col) breathing shift of `frame_count` frames of `size_px` × `size_px`."""
    cycles = np.arange(frame_count) / (FRAME_RATE_HZ * BREATHING_PERIOD_S)
    return size_px / 50 * np.outer(np.sin(2 * np.pi * cycles), [1, 0.3])


def generate_frames(frame_count, size_px):
    """Return `frame_count` noisy 16-bit frames, `size_px` square, of a texture that translates."""
    from scipy.ndimage import gaussian_filter, shift

    rng = np.random.default_rng(0)
    shifts_px = compute_shifts_px(FRAME_RATE_HZ * BREATHING_PERIOD_S, size_px)
    texture = gaussian_filter(rng.standard_normal((size_px, size_px)), size_px / 80)
    texture = 1000 * np.exp(0.4 * texture / texture.std())
    cycle_images = np.array(
        [shift(texture, shift_px, order=1, mode="mirror") for shift_px in shifts_px], np.uint16
    )
    frames = rng.integers(0, 60, (frame_count, size_px, size_px), np.uint16)
    for index, image in enumerate(cycle_images):
        frames[index :: len(cycle_images)] += image
    return frames


def write_npz(directory, frame_count, size_px=128):
    """Write a cine of `frame_count` frames and its reference track; return the cine's path."""
    path, times_s = directory / "cine.npz", np.arange(frame_count) / FRAME_RATE_HZ
    track = np.column_stack([times_s, 60 + compute_shifts_px(frame_count, size_px)])
    np.savetxt(f"{path}.csv", track, "%.3f", ",", header="time_s,row_px,col_px", comments="")
    frames = generate_frames(frame_count, size_px)
    np.savez(path, frames=frames, times_s=times_s, pixel_mm=256 / size_px)
    return path


def write_nifti(directory, frame_count):
    """Write a NIfTI cine of `frame_count` frames in `directory`, and return its path."""
    import nibabel

    image = nibabel.Nifti1Image(generate_frames(frame_count, 128)[:, None].T, np.diag([2, 2, 2, 1]))
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = 1 / FRAME_RATE_HZ
    nibabel.save(image, directory / "cine.nii")
    return directory / "cine.nii"


def write_metaimage(directory, frame_count):
    """Write a MetaImage cine of `frame_count` frames in `directory`, and return its path."""
    import SimpleITK

    image = SimpleITK.GetImageFromArray(generate_frames(frame_count, 128))
    image.SetSpacing((2, 2, 1))
    SimpleITK.WriteImage(image, directory / "cine.mha")
    return directory / "cine.mha"


def write_dicom(directory, frame_count):
    """Write `frame_count` classic DICOM images in `directory`, and return `directory`."""
    from pydicom import Dataset
    from pydicom.uid import MRImageStorage

    image = Dataset()
    image.SOPClassUID, image.PixelSpacing = MRImageStorage, [2, 2]
    image.ImageType = ["ORIGINAL", "PRIMARY", "M"]
    image.ImageOrientationPatient, image.ImagePositionPatient = [0, 1, 0, 0, 0, -1], [0, 0, 0]
    for index, pixels in enumerate(generate_frames(frame_count, 128)):
        minutes, seconds = divmod(index / FRAME_RATE_HZ, 60)
        image.AcquisitionTime = f"{minutes // 60:02.0f}{minutes % 60:02.0f}{seconds:06.3f}"
        image.InstanceNumber = index
        image.set_pixel_data(pixels, "MONOCHROME2", 16)
        image.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory


def write_trace(directory, sample_count):
    """Write a breathing trace of `sample_count` samples in `directory`, and return its path."""
    times_s, rng = np.arange(sample_count) / SAMPLE_RATE_HZ, np.random.default_rng(0)
    displacement_mm = 10 * np.sin(np.pi * times_s / BREATHING_PERIOD_S + np.sin(times_s / 7)) ** 4
    positions_mm = np.outer(displacement_mm, [0.2, 0.3, 1]) + rng.normal(0, 0.1, (sample_count, 3))
    table, header = np.column_stack([times_s, positions_mm]), "time_s,x_mm,y_mm,z_mm"
    np.savetxt(directory / "trace.csv", table, "%.3f", ",", header=header, comments="")
    return directory / "trace.csv"


def write_run(directory, duration_s):
    """Run `liver-hifu` for `duration_s` into `directory`, and return the run directory."""
    return hil.run("liver-hifu", {"duration_s": duration_s}, out=directory, report=False).folder


INPUTS = {  # label: writer, size, commands
    "`.npz` of 128 × 128, frames": (
        write_npz,
        20_000,
        [INSPECT_COMMAND, TRACK_COMMAND, RUN_COMMAND],
    ),
    "`.npz` of 512 × 512, frames": (
        partial(write_npz, size_px=512),
        2000,
        [TRACK_COMMAND, RUN_COMMAND],
    ),
    "NIfTI of 128 × 128, frames": (write_nifti, 20_000, [TRACK_COMMAND]),
    "MetaImage of 128 × 128, frames": (
        write_metaimage,
        20_000,
        [f"{TRACK_COMMAND} --time-axis 2 --frame-rate-hz {FRAME_RATE_HZ}"],
    ),
    "Classic DICOM of 128 × 128, frames": (write_dicom, 20_000, [TRACK_COMMAND]),
    "Trace at 50 Hz, samples": (
        write_trace,
        1_000_000,
        [INSPECT_COMMAND, "predict {} --horizon-ms 400"],
    ),
    "Run of `liver-hifu`, s": (write_run, 3600, [INSPECT_COMMAND, "report {}"]),
}


def measure_command(command, input_path, working_directory):
    """Return the processor time in s and the peak memory in MB of `command` on `input_path`."""
    arguments = [argument.format(input_path) for argument in command.split()]
    with subprocess.Popen(
        [*HIL_COMMAND, *arguments], cwd=working_directory, stdout=subprocess.DEVNULL
    ) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    assert exit_code in (0, 1), f"`hil {' '.join(arguments)}` exited with code {exit_code}."
    return usage.ru_utime + usage.ru_stime, get_peak_memory_mb(usage)


def measure_commands(write_input, size, commands, warm_up=False):
    """Return the time and memory of each of `commands` on `write_input`'s input of `size`.

    With `warm_up`, each command first runs once unmeasured, which compiles its kernels.
    """
    with TemporaryDirectory() as working_directory:
        (input_directory := Path(working_directory, "input")).mkdir()
        # A child inherits this process's peak memory, so another process writes the input.
        with ProcessPoolExecutor(1) as executor:
            input_path = executor.submit(write_input, input_directory, size).result()
        for command in commands if warm_up else ():
            measure_command(command, input_path, working_directory)
        return [measure_command(command, input_path, working_directory) for command in commands]


def main(label_filter=""):
    """Print a row for each command on each input whose label contains `label_filter`."""
    print_header(
        "Command",
        "Input, and unit of size",
        "Sizes",
        "Time, s",
        "Ratio of the times",
        "Peak memory, MB",
    )
    for label, (write_input, size, commands) in INPUTS.items():
        if label_filter.lower() not in label.lower():
            continue
        small_costs = measure_commands(write_input, size // 10, commands, warm_up=True)
        large_costs = measure_commands(write_input, size, commands)
        for command, (small_s, small_mb), (large_s, large_mb) in zip(
            commands, small_costs, large_costs, strict=True
        ):
            print_row(
                f"`{command.split()[0]}`",
                label,
                f"{size // 10:,} and {size:,}",
                f"{small_s:.1f} and {large_s:.1f}",
                f"{large_s / small_s:.1f}×",
                f"{small_mb:.0f} and {large_mb:.0f}",
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
