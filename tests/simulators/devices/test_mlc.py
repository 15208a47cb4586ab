"""Tests of the simulated MLC's presets and leaf servo."""

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_drivers.devices.mlc import MlcCommand
from hil_simulators.devices.mlc import Collimator
from hil_simulators.devices.mlc_options import PRESETS, MlcMachineOptions

TOLERANCE = 1e-6


def drive_leaves(model, setpoints, interval_ms):
    """Send `setpoints` every `interval_ms`; return the readbacks' times and leaf positions.

    Each command changes the dose rate, which adds a readback.
    """
    for i, leaves in enumerate(setpoints):
        command = MlcCommand(leaves, np.zeros((2, 2)), True, 1 + i % 2, np.inf)
        model.receive_command(i * interval_ms * MS, i, command)
    states = model.advance_to(len(setpoints) * interval_ms * MS)
    return np.array([s.time_ns for s in states]) / SECOND, np.array([s.leaves_mm for s in states])


@pytest.mark.parametrize(
    ("preset", "pairs", "field_mm", "middle_mm"),
    [
        ("millennium-120", 60, 400, 5),
        ("hd120", 60, 220, 2.5),
        ("agility", 80, 400, 5),
        ("unity", 80, 568, 7.1),
    ],
)
def test_preset_defines_leaf_geometry_and_all_parameters(preset, pairs, field_mm, middle_mm):
    limits = Collimator(MlcMachineOptions(preset=preset)).limits
    assert limits.pairs == pairs
    expected = [-field_mm / 2, middle_mm, field_mm / 2]
    assert limits.boundaries_mm[[0, pairs // 2 + 1, -1]] == pytest.approx(expected)
    configured = MlcMachineOptions(
        **{key: parameter.value for key, parameter in PRESETS[preset].items()}
    )
    assert {parameter.source for parameter in configured.get_parameters().values()} == {
        "the scenario"
    }


def test_dumped_options_follow_a_changed_preset():
    machine = MlcMachineOptions(min_gap_mm=0, leaf_widths_mm=[(3, 4)])
    dumped = machine.model_dump(mode="json")
    assert MlcMachineOptions(**dumped) == machine
    changed = MlcMachineOptions(**dumped | {"preset": "unity"})
    assert (changed.build_limits().speed_mm_per_s, changed.build_limits().min_gap_mm) == (60, 0)
    assert (changed.get_value("leaves_along"), changed.build_limits().pairs) == ("y", 3)


def test_plan_boundaries_replace_leaf_widths():
    assert Collimator(MlcMachineOptions(), [-3, 1, 9]).limits.boundaries_mm.tolist() == [-3, 1, 9]
    with pytest.raises(InputError, match="strictly increasing"):
        Collimator(MlcMachineOptions(), [0, 5, 5])
    with pytest.raises(InputError, match="leaf_widths_mm"):
        validate_options(MlcMachineOptions.model_validate, {"leaf_widths_mm": [5, 5]})


@pytest.mark.parametrize(("move_mm", "expected_s"), [(20, 20 / 25 + 25 / 500), (0.8, 0.08)])
def test_leaf_move_takes_minimum_time_without_overshoot(move_mm, expected_s):
    model = Collimator(MlcMachineOptions(delay_ms=0, min_gap_mm=0), [0, 5])
    times_s, leaves = drive_leaves(model, [np.full((2, 1), move_mm)], 2000)
    assert leaves.max() == pytest.approx(move_mm, abs=1e-9)
    arrived = (leaves > move_mm - TOLERANCE).all(axis=(1, 2))
    assert times_s[arrived][0] == pytest.approx(expected_s)  # a closed pair is no slower


@pytest.mark.parametrize("seed", range(12))
def test_leaves_never_collide_or_exceed_limits(seed):
    rng = np.random.default_rng(seed)
    machine = MlcMachineOptions(
        speed_mm_per_s=rng.uniform(10, 100),
        acceleration_mm_per_s2=10 ** rng.uniform(1.5, 3.7),
        min_gap_mm=rng.choice([0, 0.5, 4]),
        retraction_mm=10,
        overtravel_mm=rng.uniform(0, 12),
        cycle_ms=rng.choice([5, 10, 40]),
        beam_on_delay_ms=1.1,  # away from the servo steps, whose times are rounded to 1 ns
    )
    model = Collimator(machine, np.arange(61))
    random_setpoints = rng.normal(0, 1, (150, 2, 60)) * rng.uniform(0, 15, 60) + rng.normal(
        0, 9, (150, 1, 60)
    )
    times_s, leaves = drive_leaves(
        model, random_setpoints.repeat(rng.integers(1, 12, 150), axis=0), 10
    )
    limits, (low, high) = model.limits, leaves.transpose(1, 0, 2)
    assert (high - low).min() == pytest.approx(limits.min_gap_mm, abs=TOLERANCE)
    assert max(-low.min(), high.max()) <= limits.retraction_mm + TOLERANCE
    assert max(low.max(), -high.min()) <= limits.overtravel_mm + TOLERANCE
    speeds = np.diff(leaves.T) / np.diff(times_s)
    assert np.abs(speeds).max() <= limits.speed_mm_per_s * (1 + TOLERANCE)
    accelerations = np.diff(speeds) / ((times_s[2:] - times_s[:-2]) / 2)
    assert np.abs(accelerations).max() <= limits.acceleration_mm_per_s2 * (1 + 1e-5)


@pytest.mark.parametrize("cycle_ms", [28, 40, 100])
def test_readback_interpolation_error_is_within_chord_tolerance(cycle_ms):
    machine = MlcMachineOptions(preset="unity", cycle_ms=cycle_ms, beam_on_delay_ms=0.5)
    setpoints = np.random.default_rng(0).normal(0, 5, (10, 2, 3))
    times_s, leaves = drive_leaves(Collimator(machine, range(4)), setpoints, 100)
    fine_s, path = drive_leaves(Collimator(machine, range(4)), setpoints.repeat(100, axis=0), 1)
    inside = fine_s <= times_s[-1]
    errors = np.interp(fine_s[inside], times_s, leaves[:, 0, 0]) - path[inside, 0, 0]
    assert 0.02 < np.abs(errors).max() <= 0.05
