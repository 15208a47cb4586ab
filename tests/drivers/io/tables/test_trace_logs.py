"""Tests of scanners' breathing logs and QUASAR waveforms."""

from contextlib import suppress

import numpy as np
import pytest

import hil
from hil_drivers.core.errors import InputError
from hil_drivers.io.tables.trace import TraceOptions, read_trace


def generate_belt(rate_hz, duration_s=4):
    phases = 2 * np.pi * np.arange(duration_s * rate_hz) / rate_hz / 4
    return np.round(2000 + 1500 * np.sin(phases)).astype(int)


def format_philips(values):
    header = "## Site\n## 0 0 0\n# v1raw v2raw  v1 v2  ppu resp vsc  gx gy gz mark mark2\n"
    return header + "".join(f"1 2  3 4  5 {v} 6  0 0 0 000a 0000\n#\n" for v in values) + "1 2  3"


def format_tics(values):
    rows = (
        f"  {900 + 8 * i}  RESP  {v} {'RESP_TRIGGER' * (i % 7 == 0)}\n  {901 + 8 * i}  PULS  7\n"
        for i, v in enumerate(values)
    )
    return "SampleTime  = 8\n\nACQ_TIME_TICS  CHANNEL  VALUE  SIGNAL\n\n" + "".join(rows)


def format_pmu(values, preamble="", channel_count=1, stop_ms=3010):
    rng = np.random.default_rng(0)
    marks = ["", "5000 ", "6000 ", "5002 cushionGain 12 6002 "]
    body = "".join(
        f"{value} {rng.choice(marks, p=[0.97, 0.01, 0.01, 0.01])}" + "9 " * (channel_count - 1)
        for value in values
    )
    footer = f"LogStartMDHTime:  86399000\r\nLogStopMDHTime:   {stop_ms}\r\n6003\r\n"
    return f"1 2 20 2 {preamble}{body}5003\r\nRESP Freq Per: 15 4000\r\n{footer}"


def format_biomatrix_pmu(values):
    preamble = "5002 LOGVERSION_RESP   3 6002 7 8 9 5002 uiHwRevisionPeru/ucHWRevLevel: 15 6002 "
    return format_pmu(values, preamble, channel_count=5)


LOGS = [
    ("SCANPHYSLOG.log", format_philips, 496),
    ("Physio_RESP.log", format_tics, 50),
    ("old.resp", format_pmu, 50),
    ("new.resp", format_biomatrix_pmu, 400),
    ("RESPData_epiRT_01", lambda values: "\n".join(map(str, values)), 25),
]


def write_and_read_log(path, text, **options):
    path.write_text(text)
    return read_trace(path, TraceOptions(**options))


@pytest.mark.parametrize(("name", "format_log", "rate_hz"), LOGS)
def test_belt_log_is_timed_and_scaled_to_amplitude(tmp_path, name, format_log, rate_hz):
    values = generate_belt(rate_hz)
    trace = write_and_read_log(tmp_path / name, format_log(values), amplitude_mm=12)
    np.testing.assert_allclose(trace.times_s, np.arange(len(values)) / rate_hz, atol=1e-9)
    np.testing.assert_allclose(trace.positions_mm[:, 0], (values - 2000) / 250, atol=0.03)
    inspection = hil.inspect(tmp_path / name)
    assert inspection.facts["Period"].startswith("about 4.0 s")
    assert "arbitrary units" in inspection.needs["breathing.amplitude_mm"]


@pytest.mark.parametrize(("name", "format_log"), [log[:2] for log in LOGS])
def test_randomly_corrupted_log_gives_valid_trace_or_input_error(tmp_path, name, format_log):
    rng, text = np.random.default_rng(0), format_log(generate_belt(5))
    for _ in range(30):
        start, stop = np.sort(rng.integers(len(text) + 20, size=2))
        corrupt = text[:start] + rng.choice(["", " ", "\n", "x", " 5002 ", "9" * 30]) + text[stop:]
        with suppress(InputError):
            trace = write_and_read_log(tmp_path / name, corrupt, amplitude_mm=10, rate_hz=50)
            assert np.isfinite(trace.positions_mm).all()
            assert (np.diff(trace.times_s) > 0).all()


def test_philips_log_accepts_wired_rate(tmp_path):
    text = format_philips(generate_belt(500))
    trace = write_and_read_log(tmp_path / "a.log", text, amplitude_mm=1, rate_hz=500)
    assert trace.times_s[500] == 1


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.resp", format_pmu(range(200)), {"unit": "mm"}, "arbitrary units"),
        ("a.resp", format_pmu(range(200)), {"amplitude_mm": 1, "rate_hz": 400}, "give 50 Hz"),
        ("a.resp", format_pmu(range(200), stop_ms=1000), {}, "give 100 Hz, not 50 or 400"),
        ("a.puls", format_pmu(range(200)), {}, "cardiac or trigger log"),
        ("a.log", format_tics(range(9)).replace("RESP", "PULS"), {}, "0 breathing channels"),
        ("a.log", format_philips([0] * 9), {"amplitude_mm": 1}, "signal is constant"),
    ],
    ids=["unit", "rate", "footer", "pulse-pmu", "pulse-tics", "no-belt"],
)
def test_unusable_log_is_refused_with_its_cause(tmp_path, name, text, options, message):
    with pytest.raises(InputError, match=message):
        write_and_read_log(tmp_path / name, text, **options)


@pytest.mark.parametrize(("name", "mark"), [("wave.qrm", "."), ("wave.txt", ",")])
def test_quasar_header_numbers_are_not_samples(tmp_path, name, mark):
    values = np.random.default_rng(0).uniform(-1, 1, 30).round(4)
    text = "\n".join(["% QUASAR wave 2", "% 1 2 3", "30", "1.5", *map(str, values)])
    trace = write_and_read_log(tmp_path / name, text.replace(".", mark), rate_hz=100, unit="mm")
    np.testing.assert_array_equal(trace.positions_mm[:, 0], values)
