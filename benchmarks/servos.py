"""Compare the model-predictive servo with a tuned Smith predictor over a grid of devices.

python benchmarks/servos.py TRACES

TRACES holds the directories `tumour` and `liver-kim`. Every second trace tunes `smith` for each
device, and the others are scored. The excess error is the mean over the scored traces of
`error_mm_rms`, less that of an ideal device with the same estimator and predictor.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
from common import print_header, print_row
from scipy.optimize import differential_evolution
from servo_replay import (
    Device,
    build_replay,
    record_trace,
    replay_full_preview,
    replay_mpc,
    replay_smith,
    replay_without_lag,
    run_trace,
)

TUNING_SEED, SCORING_SEED = 100, 0
INPUT_CASES = {
    "Default estimator": {},
    "True positions": {"estimator.kind": "truth", "scanner.matrix": [32, 32]},
}
REFERENCE_DEVICE = Device(100, 10, 8)  # also run in the closed loop
# The speeds are the rounded 98th, 90th and 70th percentiles of the target's speed in all traces.
DEVICES = [
    Device(time_constant_ms, delay_ms, speed_mm_per_s)
    for speed_mm_per_s, delay_ms, time_constant_ms in product((16, 9, 5), (10, 100), (30, 100, 300))
] + [REFERENCE_DEVICE]
SMITH_BOUNDS = {
    "time_constant_ms": (5, 10_000),
    "gain": (0.1, 100),
    "integral_per_s": (0.01, 1000),
    "most_mm": (0.01, 10),
}
# Factors on the time constant and on the speed that `mpc` assumes.
MODEL_ERRORS = (1, 1), (0.7, 1), (1.3, 1), (1, 0.7), (1, 1.3), (0.7, 0.7), (1.3, 1.3)


def build_model(device, time_constant_factor=1, speed_factor=1):
    """Return the options of `mpc` for `device`, wrong by the two factors."""
    return {
        "time_constant_ms": time_constant_factor * device.time_constant_ms,
        "speed_mm_per_s": speed_factor * device.speed_mm_per_s,
    }


def compute_smith_error_mm(replays, device, parameters):
    """Return the mean RMS error over `replays` of `smith` with `parameters` on `device`."""
    return np.mean([replay_smith(replay, device, parameters) for replay in replays])


def compute_mpc_error_mm(recordings, device, *factors):
    """Return the mean RMS error over `recordings` of `mpc`, with its model wrong by `factors`."""
    return np.mean([replay_mpc(x, device, **build_model(device, *factors)) for x in recordings])


def tune_smith(recordings, device):
    """Return the best parameters of `smith` on `recordings` and `device`, and their mean error."""
    replays = [build_replay(recording, device.delay_ms) for recording in recordings]
    best = differential_evolution(
        lambda logarithms: compute_smith_error_mm(replays, device, np.exp(logarithms)),
        np.log(list(SMITH_BOUNDS.values())),
        popsize=6,
        maxiter=24,
        tol=1e-4,
        rng=0,
        polish=False,
    )
    return np.exp(best.x), best.fun


def compare_devices(tuning, scored):
    """Print the excess errors on the `scored` recordings; return `smith`'s parameters by device."""
    ideal_mm, tuning_ideal_mm = (
        np.mean([replay_without_lag(x, delay_ms=0, tick_ms=1) for x in recordings])
        for recordings in (scored, tuning)
    )
    duty_cycle = np.mean([build_replay(x, 0).is_on.mean() for x in scored])
    print(f"\nIdeal device: {ideal_mm:.3f} mm, duty cycle {duty_cycle:.2f}")
    steps_mm = np.concatenate([np.diff(x.target_mm, axis=0) for x in scored])
    speeds_mm_per_s = 1000 * np.linalg.norm(steps_mm, axis=1)
    titles = "Speed limit, mm/s (exceeded)", "Delay, ms", "Lag, ms", "Delay only", "smith", "mpc"
    print_header(*titles, "mpc / smith", "Full preview / smith", "Tuning traces", *SMITH_BOUNDS)
    tuned, previews_mm = {}, {}
    for device in DEVICES:
        time_constant_ms, delay_ms, speed = device
        replays = [build_replay(recording, delay_ms) for recording in scored]
        if (delay_ms, speed) not in previews_mm:
            pairs = zip(scored, replays, strict=True)
            previews_mm[delay_ms, speed] = np.mean([replay_full_preview(*x, speed) for x in pairs])
        tuned[device], tuning_smith_mm = tune_smith(tuning, device)
        tuning_mpc_mm = compute_mpc_error_mm(tuning, device)
        delay_mm = np.mean([replay_without_lag(x, delay_ms) for x in scored]) - ideal_mm
        smith_mm = compute_smith_error_mm(replays, device, tuned[device]) - ideal_mm
        mpc_mm = compute_mpc_error_mm(scored, device) - ideal_mm
        print_row(
            f"{speed} ({np.mean(speeds_mm_per_s > speed):.0%})",
            delay_ms,
            time_constant_ms,
            *(f"{value:.3f}" for value in (delay_mm, smith_mm, mpc_mm)),
            f"{mpc_mm / smith_mm:.2f}",
            f"{(previews_mm[delay_ms, speed] - ideal_mm) / smith_mm:.2f}",
            f"{(tuning_mpc_mm - tuning_ideal_mm) / (tuning_smith_mm - tuning_ideal_mm):.2f}",
            *(f"{value:.3g}" for value in tuned[device]),
        )
    return tuned


def compare_closed_loop(paths, inputs, recordings, device, smith_parameters):
    """Print each servo's error on `device` in runs of `paths`, and in replays of `recordings`."""
    replays = [build_replay(recording, device.delay_ms) for recording in recordings]
    smith = {"kind": "smith", **dict(zip(SMITH_BOUNDS, smith_parameters.tolist(), strict=True))}
    print_header("Servo", "Replay, mm", "Closed loop, mm", "Tick, ms (p50, p99)")
    for servo, replayed_mm in (
        (smith, compute_smith_error_mm(replays, device, smith_parameters)),
        ({"kind": "mpc"} | build_model(device), compute_mpc_error_mm(recordings, device)),
    ):
        overrides = inputs | {"device": device._asdict(), "servo": servo}
        runs = [run_trace(path, overrides, SCORING_SEED) for path in paths]
        error_mm = np.mean([run.result.metrics["error_mm_rms"] for run in runs])
        ticks_ms = np.concatenate([run.record.tick_compute_ms for run in runs])
        tick_text = "{:.3f}, {:.3f}".format(*np.percentile(ticks_ms, [50, 99]))
        print_row(servo["kind"], f"{replayed_mm:.3f}", f"{error_mm:.3f}", tick_text)


def compare_model_errors(recordings):
    """Print the error of `mpc` on `recordings` with each of `MODEL_ERRORS`."""
    print_header("Delay, ms", *(f"Lag × {lag}, speed × {speed}" for lag, speed in MODEL_ERRORS))
    for device in (REFERENCE_DEVICE, REFERENCE_DEVICE._replace(delay_ms=100)):
        errors_mm = [compute_mpc_error_mm(recordings, device, *x) for x in MODEL_ERRORS]
        print_row(device.delay_ms, *(f"{value:.2f}" for value in errors_mm))


def main(directory):
    """Print the tables for the traces in `directory`."""
    paths = [
        path for name in ("tumour", "liver-kim") for path in sorted(directory.glob(f"{name}/*"))
    ]
    for label, inputs in INPUT_CASES.items():
        print(f"\n## {label}")
        tuning = [record_trace(path, inputs, TUNING_SEED) for path in paths[::2]]
        scored = [record_trace(path, inputs, SCORING_SEED) for path in paths[1::2]]
        tuned = compare_devices(tuning, scored)
        compare_closed_loop(paths[1::2], inputs, scored, REFERENCE_DEVICE, tuned[REFERENCE_DEVICE])
    compare_model_errors(scored)  # with true positions


if __name__ == "__main__":
    main(Path(sys.argv[1]))
