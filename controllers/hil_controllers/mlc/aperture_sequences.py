"""The aperture to deliver to a static target, as a function of the delivered MU."""

import math
from bisect import bisect_right
from typing import NamedTuple, Protocol

import numpy as np
from pydantic import Field

from hil_drivers.core import options
from hil_drivers.core.arrays import AnyArray, FloatArray, IntArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.jit import compile_inline, compile_kernel
from hil_drivers.devices.mlc import MlcLimits
from hil_drivers.geometry.aperture import Aperture
from hil_drivers.geometry.beam import BeamsEyeView, LeafAxis, PlannedBeam
from hil_drivers.geometry.volume import Volume

JAW_CLEARANCE_MM = 5.0  # between a shape and the jaws, so that only the leaves define it
OUTWARD_SIGNS = np.array(
    [-1.0, 1.0]
)  # multiplied by a margin and added to (low, high) jaw positions

# Fraction of the maximum leaf speed; the dose rate is reduced where the plan needs more.
PLANNED_SPEED_FRACTION = 0.9
STOP_MARGIN_MU = 1e-9


class ApertureState(NamedTuple):
    """The aperture, jaws, beam's eye view and planned leaves at one meterset."""

    aperture: Aperture
    jaws_mm: FloatArray
    view: BeamsEyeView
    leaves_mm: FloatArray | None  # planned leaf positions; None without a plan


class ApertureSequence(Protocol):
    """The apertures and dose rates to deliver, indexed by meterset from 0 to `total_mu`."""

    total_mu: float

    def get_state(self, mu: float) -> ApertureState:
        """Return the aperture state at the meterset `mu`."""

    def advance_mu(self, mu: float, duration_s: float) -> float:
        """Return the meterset for the aperture `duration_s` of beam-on time after `mu`.

        The result stays before the next stop.
        """

    def get_mu_per_s(self, mu: float) -> float:
        """Return the dose rate in MU/s at the meterset `mu`."""

    def get_next_stop_mu(self, mu: float) -> float:
        """Return the next meterset after `mu` at which the beam must stop.

        It stops for the leaves to move between segments, and at the end of the delivery.
        """


class SingleApertureOptions(options.Options):
    """Options common to the apertures that need no plan."""

    gantry_deg: float = Field(
        0,
        ge=-360,
        le=360,
        description="Gantry angle (IEC 61217); at 0 the beam enters from anterior.",
    )
    collimator_deg: float | None = Field(
        None,
        ge=-360,
        le=360,
        description="Collimator angle. By default the leaves travel head to foot at couch angle 0.",
    )
    couch_deg: float = Field(
        0, ge=-360, le=360, description="Couch angle. The patient position is head first, supine."
    )
    mu: float | None = Field(
        None,
        gt=0,
        description="The run ends once this many MU are delivered, at the maximum dose rate.",
    )


class SingleAperture:
    """A single aperture at fixed gantry, collimator and couch angles."""

    aperture: Aperture

    def __init__(
        self, options: SingleApertureOptions, limits: MlcLimits, leaves_along: LeafAxis
    ) -> None:
        collimator_deg = options.collimator_deg
        if collimator_deg is None:
            collimator_deg = 90 if leaves_along == "x" else 0
        self.view = BeamsEyeView(
            options.gantry_deg, collimator_deg, options.couch_deg, leaves_along
        )
        self.total_mu, self._mu_per_s = options.mu or math.inf, limits.max_mu_per_s
        self._jaws_mm: FloatArray | None = None

    def get_state(self, mu: float) -> ApertureState:
        if self._jaws_mm is None:
            self._jaws_mm = self.aperture.bounds_mm + JAW_CLEARANCE_MM * OUTWARD_SIGNS
        return ApertureState(self.aperture, self._jaws_mm, self.view, None)

    def advance_mu(self, mu: float, duration_s: float) -> float:
        return mu

    def get_mu_per_s(self, mu: float) -> float:
        return self._mu_per_s

    def get_next_stop_mu(self, mu: float) -> float:
        return self.total_mu


class ContourAperture(SingleAperture):
    """The projection of the target's forecast volume, with a margin."""

    class Options(SingleApertureOptions):
        """The beam's angles and meterset, and the margin around the target."""

        margin_mm: float = Field(
            0, ge=0, le=50, description="Isotropic margin in mm around the projection."
        )

    def __init__(self, options: Options, limits: MlcLimits, leaves_along: LeafAxis) -> None:
        super().__init__(options, limits, leaves_along)
        self._margin_mm = options.margin_mm

    def build_aperture(self, volume: Volume, target_mm: FloatArray) -> Aperture:
        """Return the aperture around `volume`, with `target_mm` translated to the isocentre."""
        return Aperture.from_outline(
            self.view.project_points(volume.rings_mm - target_mm), self._margin_mm
        )


class CircularAperture(SingleAperture):
    """A circle, centred on the target."""

    class Options(SingleApertureOptions):
        """The beam's angles and meterset, and the circle's diameter."""

        diameter_mm: float = Field(30, ge=2, le=400, description="Diameter in mm at the isocentre.")

    def __init__(self, options: Options, limits: MlcLimits, leaves_along: LeafAxis) -> None:
        super().__init__(options, limits, leaves_along)
        self.aperture = Aperture.from_outline(np.zeros((1, 1, 2)), options.diameter_mm / 2)


class RectangularAperture(SingleAperture):
    """A rectangle, centred on the target."""

    class Options(SingleApertureOptions):
        """The beam's angles and meterset, and the rectangle's side lengths."""

        along_mm: float = Field(
            30, ge=2, le=400, description="Side length in mm along the direction of leaf travel."
        )
        across_mm: float = Field(
            30, ge=2, le=400, description="Side length in mm across the direction of leaf travel."
        )

    def __init__(self, options: Options, limits: MlcLimits, leaves_along: LeafAxis) -> None:
        super().__init__(options, limits, leaves_along)
        edges_mm, span_mm = np.outer([options.across_mm, options.along_mm], OUTWARD_SIGNS / 2)
        self.aperture = Aperture(edges_mm, span_mm[:, None].copy())


class ControlPointSequence:
    """The control points of `beam`, timed for the machine's `limits`.

    A segment joins two consecutive control points between which the meterset increases.
    """

    def __init__(self, beam: PlannedBeam, limits: MlcLimits) -> None:
        self.beam, self.total_mu = beam, float(beam.meterset_mu[-1])
        self._angles_deg = np.column_stack([beam.gantry_deg, beam.collimator_deg, beam.couch_deg])
        self._static_view = None
        if not np.ptp(self._angles_deg, axis=0).any():
            self._static_view = self._build_view(self._angles_deg[0])
        exposed_mm = _compute_exposed_spans_mm(beam)
        _validate_leaf_travel(beam, exposed_mm, limits)

        self._segment_starts = segment_starts = np.flatnonzero(np.diff(beam.meterset_mu) > 0)
        self._knots_mu = np.r_[beam.meterset_mu[segment_starts], self.total_mu]
        max_mu_per_s = min((beam.dose_rate_mu_per_min or np.inf) / 60, limits.max_mu_per_s)
        is_exposed = np.isfinite(exposed_mm[segment_starts]) | np.isfinite(
            exposed_mm[segment_starts + 1]
        )
        travel_mm = np.abs(np.diff(beam.leaves_mm, axis=0))[segment_starts].max(
            (1, 2), where=is_exposed, initial=0
        )
        rotation_deg = np.abs(np.diff(self._angles_deg, axis=0))[segment_starts].max(axis=1)
        min_durations_s = [
            np.diff(self._knots_mu) / max_mu_per_s,
            travel_mm / (PLANNED_SPEED_FRACTION * limits.speed_mm_per_s),
            rotation_deg / limits.gantry_deg_per_s,
        ]
        self._knots_s = np.r_[0, np.max(min_durations_s, axis=0).cumsum()]
        self._rates_mu_per_s = (np.diff(self._knots_mu) / np.diff(self._knots_s)).tolist()
        discontinuities = [
            any((values[end] != values[start]).any() for values in (beam.leaves_mm, beam.jaws_mm))
            for end, start in zip(segment_starts[:-1] + 1, segment_starts[1:], strict=True)
        ]
        self._stops_mu = self._knots_mu[1:][[*discontinuities, True]].tolist()
        self.get_state(self.advance_mu(0, 0))  # compile the kernels before the clock starts

    @property
    def beam_on_s(self) -> float:
        """The beam-on time in seconds that the whole beam needs."""
        return float(self._knots_s[-1])

    def get_state(self, mu: float) -> ApertureState:
        leaves_mm, jaws_mm = self.interpolate_arrays(mu, self.beam.leaves_mm, self.beam.jaws_mm)
        aperture = Aperture.from_leaves(self.beam.boundaries_mm, leaves_mm, jaws_mm)
        return ApertureState(aperture, jaws_mm, self.get_view(mu), leaves_mm)

    def get_view(self, mu: float | FloatArray) -> BeamsEyeView:
        """Return the beam's eye view at `mu`, which is one meterset or an array of them."""
        return self._static_view or self._build_view(
            self.interpolate_arrays(mu, self._angles_deg)[0]
        )

    def interpolate_arrays(self, mu: float | FloatArray, *arrays: AnyArray) -> list[AnyArray]:
        """Interpolate `arrays`, each indexed by control point, at one or more metersets `mu`."""
        metersets_mu = np.array(mu, float)
        return [
            _interpolate_control_points(
                self._knots_mu,
                self._segment_starts,
                values.reshape(len(values), -1),
                metersets_mu.ravel(),
            ).reshape(metersets_mu.shape + values.shape[1:])
            for values in arrays
        ]

    def advance_mu(self, mu: float, duration_s: float) -> float:
        advanced_mu = _advance_meterset(self._knots_mu, self._knots_s, float(mu), float(duration_s))
        return min(advanced_mu, self.get_next_stop_mu(mu) - STOP_MARGIN_MU)

    def get_mu_per_s(self, mu: float) -> float:
        return self._rates_mu_per_s[self._knots_mu[1:-1].searchsorted(mu, "right")]

    def get_next_stop_mu(self, mu: float) -> float:
        return self._stops_mu[min(bisect_right(self._stops_mu, mu), len(self._stops_mu) - 1)]

    def _build_view(self, angles_deg: FloatArray) -> BeamsEyeView:
        beam, (gantry, collimator, couch) = self.beam, angles_deg.T
        return BeamsEyeView(
            gantry, collimator, couch, beam.leaves_along, beam.patient_position, beam.source_mm
        )


@compile_inline
def _find_segment(knots: FloatArray, value: float) -> tuple[int, float]:
    """Return the segment of `knots` nearest to `value`, and the fractional position in it."""
    segment = int(np.searchsorted(knots[1:-1], value, "right"))
    return segment, (value - knots[segment]) / (knots[segment + 1] - knots[segment])


@compile_kernel
def _interpolate_control_points(
    knots_mu: FloatArray, segment_starts: IntArray, values: FloatArray, metersets_mu: FloatArray
) -> FloatArray:
    out = np.empty((len(metersets_mu), values.shape[1]))
    for i, mu in enumerate(metersets_mu):
        segment, fraction = _find_segment(knots_mu, mu)
        before, after = values[segment_starts[segment]], values[segment_starts[segment] + 1]
        for j in range(len(before)):
            out[i, j] = before[j] + fraction * (after[j] - before[j])
    return out


@compile_kernel
def _advance_meterset(
    knots_mu: FloatArray, knots_s: FloatArray, mu: float, duration_s: float
) -> float:
    return _interpolate_clamped(
        knots_s, knots_mu, _interpolate_clamped(knots_mu, knots_s, mu) + duration_s
    )


@compile_inline
def _interpolate_clamped(knots: FloatArray, knot_values: FloatArray, value: float) -> float:
    segment, fraction = _find_segment(knots, value)
    return knot_values[segment] + min(max(fraction, 0.0), 1.0) * (
        knot_values[segment + 1] - knot_values[segment]
    )


def _compute_exposed_spans_mm(beam: PlannedBeam) -> FloatArray:
    """Return the (control point, 2, pair) opening edges of `beam`, NaN for unexposed pairs."""
    openings = map(
        Aperture.from_leaves,
        [beam.boundaries_mm] * len(beam.jaws_mm),
        beam.leaves_mm,
        beam.jaws_mm,
        strict=True,
    )
    return np.array(
        [
            np.where(
                (np.diff(opening.edges_mm) > 0) & (opening.spans_mm[1] > opening.spans_mm[0]),
                opening.spans_mm,
                np.nan,
            )
            for opening in openings
        ]
    )


def _validate_leaf_travel(beam: PlannedBeam, exposed_mm: FloatArray, limits: MlcLimits) -> None:
    if np.isnan(exposed_mm).all():
        raise InputError(
            f"plan.file: beam {beam.number} is closed throughout; select another beam."
        )
    outwards_mm = exposed_mm * [[-1], [1]]
    for key, required_mm, allowed_mm in (
        ("retraction_mm", np.nanmax(outwards_mm), limits.retraction_mm),
        ("overtravel_mm", -np.nanmin(outwards_mm), limits.overtravel_mm),
    ):
        if required_mm > allowed_mm:
            raise InputError(
                f"plan.file: beam {beam.number} needs {required_mm:g} mm of device.{key}, but "
                f"the machine has {allowed_mm:g} mm. Select the plan's machine with device.preset, "
                f"or increase device.{key}."
            )
