"""Fixtures that the tests of every package share."""

import csv
import gc
import socket
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, map_coordinates

import hil
from hil_controllers.estimation.interface import Estimate
from hil_drivers.devices.openigtlink.connections import IgtlReceiver, TcpAddress
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors


@pytest.fixture(scope="module", autouse=True)
def freeze_garbage_collector():
    """Exclude pytest's objects from the garbage collections of runs and studies, to save time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def unfreeze_for_hypothesis(request):
    """Undo `gc.freeze` for Hypothesis, whose `gc.get_referrers` call skips frozen objects."""
    if request.node.get_closest_marker("hypothesis"):
        gc.unfreeze()


@pytest.fixture
def data_directory():
    """Return the directory of the real data sets, or skip the test if it does not exist."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip(f"the real data directory {directory} does not exist")
    return directory


@pytest.fixture
def run_scenario(tmp_path):
    """Return a function that runs a scenario for 8 s. In its keywords, `__` stands for a dot."""
    run_indices = count()

    def run_scenario(scenario="liver-hifu", report=False, **settings):
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        if scenario != "recorded-hifu":
            settings = {"duration_s": 8} | settings
        return hil.run(scenario, settings, out=tmp_path / f"run-{next(run_indices)}", report=report)

    return run_scenario


@pytest.fixture
def get_failed_checks():
    """Return a function that names a result's failed checks, except host-dependent ones."""
    return lambda result: {
        check.name
        for check in result.checks
        if check.status == "fail" and not check.name.startswith(("compute", "lateness"))
    }


@pytest.fixture
def read_csv_rows():
    """Return a function that reads a CSV file as a list of dictionaries."""

    def read_csv_rows(path):
        with path.open() as file:
            return list(csv.DictReader(file))

    return read_csv_rows


@pytest.fixture
def make_estimate():
    """Return a function that builds an `Estimate` from a time, a position and a confidence."""

    def make_estimate(time_s, position_mm, confidence=1.0):
        position_mm = np.array(position_mm, float)
        return Estimate(round(time_s * 1e9), None, position_mm, None, confidence, None, None)

    return make_estimate


@pytest.fixture
def close_at_teardown():
    """Return a function that returns its argument, and closes it when the test ends."""
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


@pytest.fixture
def connect_to_port(close_at_teardown):
    """Return a function that opens a TCP connection to a port on the loopback interface."""
    return lambda port: close_at_teardown(socket.create_connection(("127.0.0.1", port), 30))


@pytest.fixture
def get_port():
    """Return a function that gives the TCP port of an `IgtlReceiver` or an `IgtlSender`."""
    return lambda server: int(server.endpoint.name.split(":")[1])


@pytest.fixture
def igtl_receiver(close_at_teardown):
    """Return an `IgtlReceiver` that listens on a free port."""
    return close_at_teardown(IgtlReceiver(TcpAddress(port=0)))


class TexturedSheet:
    """A non-square texture that translates sinusoidally, mostly along the rows, by `shifts_px`."""

    def __init__(self, duration_s=24, rate_hz=5, zoom=1):
        self.pixel_mm, self.zoom = 2 / zoom, zoom
        texture = gaussian_filter(np.random.default_rng(0).standard_normal((160, 140)), 1.6)
        self.texture = 100 * np.exp(0.4 * texture / texture.std())
        self.times_s = np.arange(duration_s * rate_hz) / rate_hz
        self.shifts_px = zoom * np.outer(np.sin(2 * np.pi * self.times_s / 4), [2.5, -0.8])

    def render_images(self):
        """Return the image at each of `times_s`, with shape (frames, rows, columns)."""
        grid = np.indices((72 * self.zoom, 56 * self.zoom))
        coordinates = (grid - self.shifts_px[:, :, None, None]) / self.zoom + 40
        return np.array([map_coordinates(self.texture, frame) for frame in coordinates], np.float32)

    def make_frames(self, images=None):
        """Return `images`, by default the rendered ones, as a list of `Frame`."""
        geometry = SliceGeometry((self.pixel_mm,) * 2, np.zeros(3), get_direction_vectors("IP"))
        images = self.render_images() if images is None else images
        times_ns = np.rint(self.times_s * 1e9).astype(int).tolist()
        return [Frame(i, times_ns[i], image, geometry) for i, image in enumerate(images)]

    def save_cine(self, path, images=None):
        """Write `images`, by default the rendered ones, to the NPZ file `path`; return `path`."""
        images = self.render_images() if images is None else images
        np.savez(path, frames=images, times_s=self.times_s, pixel_mm=self.pixel_mm)
        return path

    def save_track(self, path, point_px=(30, 20), gaps=()):
        """Write the track of `point_px` to `path`, without the frames in `gaps`; return `path`."""
        lines = [
            f"{i},{r},{c}" for i, (r, c) in enumerate(point_px + self.shifts_px) if i not in gaps
        ]
        path.write_text("\n".join(["frame,row_px,col_px", *lines]))
        return path


@pytest.fixture
def make_sheet():
    """Return the class `TexturedSheet`."""
    return TexturedSheet
