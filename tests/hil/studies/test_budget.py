import json
import math

import pytest

import hil
from hil.studies.budget import build_ladder
from hil.studies.delay_search import DelaySearch, bracket_failure, get_configured_delay_ms
from hil.studies.execution.jobs import WORKER_DIED, JobOutcome
from hil.studies.execution.variants import build_grid


def simulate_delays(data, seed):
    """Latency is 56.5 ms plus the transport delay; the error limit is 200 ms end to end."""
    latency_ms = 56.5 + data["transport"]["delay_ms"]
    end_to_end_ms = latency_ms + data["device"]["delay_ms"]
    checks = {"latency": (latency_ms, 80), "error": (end_to_end_ms / 200, 1)}
    if limit_ms := data["limits"]["end_to_end_ms"]:
        checks["end_to_end"] = (end_to_end_ms, limit_ms)
    failed = [name for name, (value, limit) in checks.items() if value > limit]
    return JobOutcome({"duty_cycle": 1}, failed, checks)


def test_budget_matches_closed_form_on_sinusoid(short_run, tmp_path):
    """A delay of 107 ms lies between the device's updates, and over the latency limit."""
    omega, half_hold = math.pi, math.pi * 0.05
    correlation = math.cos(omega * 0.107 + half_hold) * math.sin(half_hold) / half_hold
    limits = {"error_mm_rms": 5 * math.sqrt(1 - correlation), "error_over_3mm_share": 1}
    overrides = short_run | {"limits": limits}
    result = hil.budget("liver-hifu", overrides, seeds=1, workers=0, out=tmp_path)
    error = result.error_margin
    assert result.crossing_end_to_end_ms == pytest.approx(107, abs=2)
    assert (result.stated.end_to_end_ms, error.largest.end_to_end_ms) == (80, 100)
    assert (error.margin_ms, error.limited_by) == (pytest.approx(25, abs=1), ["error"])
    assert (result.margin_ms, result.limited_by) == (13, ["latency"])
    assert (result.verdict, result.costliest) == ("pass", "predictor")
    assert result.ladder[-1].means["error_mm_rms"].value < 0.02


def test_budget_command_fails_over_latency_limit(mock_runs, run_command, tmp_path):
    mock_runs(simulate_delays)
    exit_code, stdout, _ = run_command("budget", "liver-hifu", "--set", "transport.delay_ms=40")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (exit_code, summary["margin_ms"], summary["largest"]["value_ms"]) == (1, -17, 23)
    assert summary["headline"] == stdout.splitlines()[0]
    assert summary["headline"] == (
        "FAIL liver-hifu: The margin to the latency limit is -17 ms, and to the error limits "
        "+93 ms. The latency limit binds."
    )
    assert summary["ladder"][0]["tally"]["passed"] == 0


@pytest.mark.parametrize(
    ("overrides", "verdict", "margin_ms", "headline"),
    [
        ({}, "pass", 123, "at least +1000 ms, and to the error limits +123 ms. The error limits"),
        ({"limits.end_to_end_ms": 100}, "pass", 23, "is +23 ms, and to the error limits +123 ms"),
        ({"limits.end_to_end_ms": 70}, "fail", -7, "is -7 ms"),
        (
            {"transport.delay_ms": 40},
            "fail",
            None,
            "(by 16.5 ms) as stated, and also at the lowest",
        ),
    ],
)
def test_margin_of_device_delay_covers_every_limit(
    overrides, verdict, margin_ms, headline, mock_runs, tmp_path
):
    mock_runs(simulate_delays)
    result = hil.budget("liver-hifu", overrides, key="device.delay_ms", workers=0, out=tmp_path)
    assert (result.verdict, result.margin_ms) == (verdict, margin_ms)
    assert headline in result.headline


def test_failing_offset_search_says_that_it_fails_as_stated(mock_runs, tmp_path):
    checks = {"latency": (95, 80), "error": (2, 1)}
    mock_runs(lambda data, seed: JobOutcome({"latency_ms_p50": 90}, list(checks), checks))
    stages = [{"name": "net", "delay": {"kind": "constant", "delay_ms": 35}}]
    overrides = {"transport.stages": stages}
    result = hil.budget("liver-hifu", overrides, seeds=1, workers=0, out=tmp_path)
    assert result.headline.endswith(
        "It fails the latency limit (by 15.0 ms) and the error limits as stated, which is the "
        "lowest delay tried: transport.stages.net.delay.offset_ms 0, median latency 90.0 ms."
    )
    assert "As stated it fails: latency, error." in result.list_findings()


def test_budget_is_aborted_when_host_failure_cuts_a_search_short(mock_runs, tmp_path):
    def get_outcome(data, seed):
        return WORKER_DIED if data["transport"]["delay_ms"] > 60 else simulate_delays(data, seed)

    mock_runs(get_outcome)
    result = hil.budget("liver-hifu", seeds=1, workers=0, out=tmp_path)
    assert result.verdict == "aborted"
    assert "to the error limits at least +50 ms" in result.headline


@pytest.mark.parametrize(
    ("is_passing", "expected"),
    [
        (lambda ms: ms <= 123, (123, 124)),
        (lambda ms: ms <= 4, (4, 5)),
        (lambda ms: ms <= 50 or ms > 400, (50, 51)),
        (lambda ms: False, (None, 0)),
        (lambda ms: True, (1000, None)),
    ],
)
def test_search_brackets_first_failure(is_passing, expected):
    assert bracket_failure(is_passing, 0, 10, 1000) == expected


def test_duty_cycle_of_worst_seed_can_make_margin_negative(mock_runs, tmp_path):
    def get_outcome(data, seed):
        duty_cycle = 1 - data["transport"]["delay_ms"] * seed / 128
        checks = {"error": (0.1, 1), "duty_cycle": (duty_cycle, 0.95)}
        return JobOutcome({"duty_cycle": duty_cycle}, ["duty_cycle"] * (duty_cycle < 0.95), checks)

    mock_runs(get_outcome)
    result = hil.budget("liver-hifu", seeds=2, workers=0, out=tmp_path)
    assert (result.verdict, result.margin_ms, result.limited_by) == ("fail", -4, ["duty_cycle"])


def test_serial_mlc_starts_from_preset_delay_and_keeps_preset_when_idealized():
    overrides = {"device": {"kind": "serial-mlc", "preset": "unity"}}
    (baseline,) = build_grid(["liver-mlc"], {}, overrides, 1)
    assert get_configured_delay_ms(baseline, "device.delay_ms") == 30
    device = build_ladder(baseline)[0]["ideal device"].data["device"]
    assert (device["kind"], device["preset"], device["delay_ms"]) == ("mock-mlc", "unity", 0)


def test_budget_refuses_key_that_is_not_a_delay():
    with pytest.raises(hil.InputError, match=r"did you mean transport\.delay_ms"):
        hil.budget("liver-hifu", key="transport.delay")


@pytest.mark.parametrize(
    ("key", "expected_key"),
    [
        ("transport.delay_ms", "transport.stages.network.delay.offset_ms"),
        ("transport.stages.recon.delay.delay_ms", "transport.stages.recon.delay.delay_ms"),
        ("processing.budget_ms", "processing.delay.offset_ms"),
        ("device.delay_ms", "device.delay.offset_ms"),
    ],
)
def test_search_changes_the_distribution_that_replaces_its_key(key, expected_key):
    delay = {"kind": "constant", "delay_ms": 4}
    stages = [
        {"name": "network", "delay": delay},
        {"name": "recon", "delay": delay, "serial": True},
    ]
    overrides = {"transport.stages": stages, "processing.delay": delay, "device.delay": delay}
    (baseline,) = build_grid(["liver-hifu"], {}, overrides, 1)
    assert DelaySearch(baseline, key, None).key == expected_key
    changed = baseline.apply_changes({}, {expected_key: 9})
    assert get_configured_delay_ms(changed, expected_key) == 9
    assert build_ladder(baseline)[0]["ideal device"].data["device"]["delay_ms"] == 0


def test_margin_to_each_limit_is_that_of_the_worst_seed(mock_runs, tmp_path):
    def get_outcome(data, seed):
        checks = {"error": (0.3 - seed / 10, 1), "duty_cycle": (0.99 - seed / 100, 0.95)}
        return JobOutcome({"duty_cycle": 1}, [], checks)

    mock_runs(get_outcome)
    margins = hil.budget("liver-hifu", max_ms=11, workers=0, out=tmp_path).limit_margins
    assert [(margin.check, margin.seed, margin.margin) for margin in margins] == [
        ("error", 0, pytest.approx(0.7)),
        ("duty_cycle", 2, pytest.approx(0.02)),
    ]
