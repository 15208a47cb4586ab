"""Construct estimators and predictors, and read a cine, for a program that has its own loop."""

from pathlib import Path
from typing import Any

from hil.tools.track.frames import iter_cine_frames, read_planes
from hil_controllers.estimation.interface import Estimator
from hil_controllers.estimation.plane_fusion import PlaneFusionEstimator
from hil_controllers.prediction.interface import Predictor
from hil_controllers.warm_up import compile_fusion_kernels, compile_kernels
from hil_drivers.core.options import validate_options
from hil_drivers.devices.scanner import Frame
from hil_scenarios.config.components import IMAGE_ESTIMATORS, REAL_PREDICTORS


def create_estimator(
    kind: str | type = "direct-pca", *, crossing_planes: bool = False, **options: object
) -> Estimator:
    """Return a new estimator. `kind` and `options` are the keys of a scenario's `estimator`.

    Call its `learn(frames, prescription)` once, and then `update(frame)` for each frame. With
    `crossing_planes` it fuses the planes that the frames' `slice` tells apart.
    Raises `InputError` for an unknown kind or an invalid option.
    """
    spec = validate_options(IMAGE_ESTIMATORS.resolve_section, {"kind": kind, **options})
    if not spec.is_plugin:
        compile_kernels(spec.build_component())  # so that the first frame is not late
    if crossing_planes:
        compile_fusion_kernels()
        return PlaneFusionEstimator(spec.build_component)
    return spec.build_component()


def create_predictor(kind: str | type = "adaptive", **options: object) -> Predictor:
    """Return a new predictor. `kind` and `options` are the keys of a scenario's `predictor`.

    Call its `observe(estimate)` for each valid estimate in time order, and `at(time_ns)` for a
    forecast. Raises `InputError` for an unknown kind or an invalid option.
    """
    spec = validate_options(REAL_PREDICTORS.resolve_section, {"kind": kind, **options})
    return spec.build_component()


def read_frames(cine: str | Path, **cine_options: Any) -> list[Frame]:
    """Return the frames of the file or directory `cine`, which may have crossing planes.

    `cine_options` gives metadata that the file lacks, as in `track`.
    Raises `InputError` if the cine cannot be read.
    """
    return list(iter_cine_frames(read_planes(Path(cine), cine_options)))
