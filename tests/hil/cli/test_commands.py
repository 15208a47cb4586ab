"""Tests of the command line's output files, messages and exit codes."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import h5py
import numpy as np
import pytest
from PIL import Image

import hil
from hil.cli.app import main


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_run_writes_all_output_files_and_escapes_user_text(tmp_path, capsys):
    (tmp_path / "[red]a.yaml").write_text(
        "description: <script>x</script>\nlimits: {latency_ms: 9}"
    )
    assert main(["run", "[red]a.yaml", "--set", "duration_s=2", "--seed", "5"]) == 1
    assert "FAIL [red]a, seed 5" in capsys.readouterr().out
    [run_directory] = (tmp_path / "runs").iterdir()
    expected_names = {"summary.json", "scenario.yaml", "frames.csv", "run.h5", "report.html"}
    assert {path.name for path in run_directory.iterdir()} == expected_names
    page = (run_directory / "report.html").read_text()
    assert "<script>" not in page
    assert page.count("data:image/png") == page.count("src=") == 4
    summary = json.loads((run_directory / "summary.json").read_text())
    assert (summary["format"], summary["verdict"], summary["seed"]) == (1, "fail", 5)
    assert summary["checks"][0] | {"value": 0} == {
        "percentile": None,
        "name": "latency",
        "value": 0,
        "limit": 9,
        "unit": "ms",
        "status": "fail",
    }


def test_run_rejects_non_empty_output_directory(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    assert main(["run", "liver-hifu", "--out", "out"]) == 2
    assert "already in use" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]


def test_list_prints_scenario_names_and_show_applies_overrides(capsys):
    assert main(["list"]) == main(["show", "liver-hifu", "--set", "transport.delay_ms=25"]) == 0
    output = capsys.readouterr().out
    assert "recorded-hifu" in output
    assert "delay_ms: 25" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nothing", "no such scenario"),
        ("run liver-hifu --set seed", "KEY=VALUE"),
        ("run liver-hifu --set seed=1 --set seed=2", "set twice"),
        ("run liver-hifu --sed 1", "--sed"),
        pytest.param("run " + "long" * 99, "no such scenario", id="long name"),
        pytest.param("run liver-hifu --out " + "long" * 99, "Cannot write", id="long out"),
        ("run recorded-hifu", "scanner.file"),
        ("track cine.npz", "nothing to track"),
        ("track cine.npz --point 3", "ROW,COL"),
        ("track cine.npz --point 30,99", "outside the image"),
        ("track cine.npz --point nan,9", "outside the image"),
        ("track cine.npz --point 30,20 --reference-frame 55", "learning frames"),
        ("track cine.npz --point 30,20 --estimator truth", "unknown kind"),
        ("track cine.npz --point 30,20 --pixel-mm big", "pixel_mm"),
        ("track cine.npz --thermometry paper", "--thermometry paper"),
        ("sweep liver-hifu --patience-s 0", "--patience-s"),
        ("track cine.npz --mask cine.npz", "not a mask"),
        ("track absent.npz --point 3,3", "absent.npz"),
        ("reproduce direct", "direct-pca"),
        ("reproduce direct-pca cine.npz", "need 40 s"),
    ],
)
def test_bad_input_exits_2_with_message_and_no_output_directory(
    make_sheet, tmp_path, capsys, arguments, message
):
    make_sheet(duration_s=12).save_cine(tmp_path / "cine.npz")
    assert main(arguments.split()) == 2
    output = "".join(capsys.readouterr())
    assert message in output
    assert "Traceback" not in output
    assert not (tmp_path / "runs").exists()


def test_version_flag_prints_installed_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.strip() == version("mr-hil")


def test_help_does_not_import_numpy():
    code = "import sys, hil.cli.app; hil.cli.app.main(['--help']); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_inspect_trace_does_not_import_unrelated_libraries(tmp_path):
    (tmp_path / "a.csv").write_text("time_s,x_mm\n0,1\n1,2\n")
    slow_imports = {"numba", "scipy", "pydicom", "matplotlib"}
    code = (
        f"import sys, hil; hil.inspect('a.csv'); sys.exit(len({slow_imports} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_track_writes_points_contour_fields_and_animation(make_sheet, tmp_path):
    phantom = make_sheet(duration_s=14)
    mask = np.zeros((72, 56), np.uint8)
    mask[40:50, 25:31] = 255
    Image.fromarray(mask).save("mask.png")
    cine = str(phantom.save_cine(tmp_path / "cine.npz"))
    options = "--point 30,20 --point 20,35.5 --mask mask.png --reference-frame 4 --fields --out o"
    assert main(["track", cine, *options.split()]) == 0

    def read_coordinates_px(name):
        return np.loadtxt(f"o/{name}", delimiter=",", skiprows=1)[:, 3:5].reshape(70, -1, 2)

    displacements_px = (phantom.shifts_px - phantom.shifts_px[4])[:, None]
    assert (tmp_path / "o/points.csv").read_text().startswith("frame,time_s,point,row_px,col_px,")
    points_px = np.array([(30, 20), (20, 35.5), (44.5, 27.5)])
    assert read_coordinates_px("points.csv") == pytest.approx(points_px + displacements_px, abs=0.1)
    contours_px = read_coordinates_px("contour.csv")
    assert contours_px[4].min(axis=0).tolist() == [39.5, 24.5]
    assert contours_px == pytest.approx(contours_px[4] + displacements_px, abs=0.25)
    with h5py.File("o/fields.h5") as file:
        assert file["flow_px"][:, :, 30, 20] == pytest.approx(displacements_px[:, 0], abs=0.25)
    with Image.open("o/overlay.gif") as animation:
        assert animation.n_frames == 70
    assert json.loads((tmp_path / "o/summary.json").read_text())["modes"][0] == "breathing"


def test_track_excludes_blank_frame_from_learning(make_sheet, tmp_path):
    phantom = make_sheet(duration_s=11)
    images = phantom.render_images()
    images[0] = 0
    cine = phantom.save_cine(tmp_path / "cine.npz", images)
    tracks = hil.track(cine, [(30, 20)], reference_frame=10)
    assert tracks.points_px[1:, 0] == pytest.approx(
        np.add((30, 20), phantom.shifts_px[1:]), abs=0.1
    )
    assert tracks.metrics["frames_rejected"] == 1
    with Image.open(tracks.folder / "overlay.gif") as animation:
        animation.seek(5)
        assert 50 < np.mean(animation.convert("L")) < 200
    with pytest.raises(hil.InputError, match="frame 0 is blank"):
        hil.track(cine, [(30, 20)])


def test_tracking_is_causal(make_sheet, tmp_path):
    phantom = make_sheet(duration_s=14)
    images = phantom.render_images()
    original = hil.track(phantom.save_cine(tmp_path / "a.npz"), [(30, 20)], animation=False)
    images[60:] = 5 * np.roll(images[60:], 2, axis=2)
    changed = hil.track(phantom.save_cine(tmp_path / "b.npz", images), [(30, 20)], animation=False)
    assert np.flatnonzero((original.points_px != changed.points_px).any(axis=(1, 2)))[0] == 60
    assert original.folder != changed.folder


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((72, 56)), "two values"),
        (np.ones((56, 72)), "shape"),
        (np.eye(72, 56) * 1j, "not a mask"),
        (np.zeros((72, 56), "f4,i4"), "not a mask"),
        (np.arange(72 * 56).reshape(72, 56), "two values"),
        (np.isin(np.arange(72 * 56), [300, 900]).reshape(72, 56), "2 separate regions"),
        (np.arange(72 * 56).reshape(72, 56) != 300, "invert"),
    ],
)
def test_track_rejects_invalid_mask(make_sheet, tmp_path, values, message):
    np.save("mask.npy", values)
    with pytest.raises(hil.InputError, match=message):
        hil.track(make_sheet(duration_s=11).save_cine(tmp_path / "cine.npz"), mask="mask.npy")


@pytest.mark.parametrize("command", ["list", "show liver-hifu", "run --help"])
def test_closed_stdout_pipe_exits_0_without_error_output(command):
    reader, writer = os.pipe()
    os.close(reader)
    script = "import sys, hil.cli.app; sys.exit(hil.cli.app.main())"
    with os.fdopen(writer) as closed_pipe:
        process = subprocess.run(
            [sys.executable, "-c", script, *command.split()],
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
            check=False,
        )
    assert (process.returncode, process.stderr) == (0, b"")
