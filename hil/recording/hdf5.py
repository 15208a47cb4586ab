"""A run's run.h5, which stores its record except for the frames and the scenario.

Stored names are written out here and never derived from field names, so that renaming a field
cannot change the format.
"""

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import h5py
import numpy as np

from hil.recording.migrations import migrate_tree
from hil.recording.output_directory import RUN_FORMAT, write_atomically
from hil.recording.record import (
    ApertureView,
    DeviceTrace,
    Exposure,
    FluenceMaps,
    FrameRecord,
    Record,
    SliceView,
    Snapshot,
)
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.devices.mlc import MlcLimits
from hil_drivers.geometry.beam import BeamsEyeView, PlannedBeam
from hil_drivers.geometry.slices import SliceGeometry
from hil_scenarios.config.limits import Feature
from hil_scenarios.modalities.hifu import HeatRecord
from hil_scenarios.modalities.mlc import MlcRecord, ReferenceApertures
from hil_simulators.thermal.tissue import ThermalSection

MIN_COMPRESSED_BYTES = 32_768  # except in double precision, whose low bits do not compress
CHUNK_BYTES = 262_144

Tree = dict[str, Any]  # a group of run.h5


def _map_fields(same_names: str, **field_names: str) -> dict[str, str]:
    """Return field names by stored name: `same_names`, separated by spaces, and `field_names`."""
    return {name: name for name in same_names.split()} | field_names


LAYOUTS: dict[type, dict[str, str]] = {
    Snapshot: _map_fields("time_ns image contour_px slice"),
    SliceGeometry: _map_fields("pixel_mm origin_mm axes thickness_mm"),
    SliceView: _map_fields("slice time_ns image forecast_px true_px"),
    HeatRecord: _map_fields(
        "time_ns voxel_c centre_c wanted_c measured_ns measured_c trusted sections "
        "target_radius_mm totals"
    ),
    ThermalSection: _map_fields("offsets_mm rise_c dose_cem43"),
    MlcRecord: _map_fields(
        "boundaries_mm prescribed_mu preset limits beam reference",
        finished="is_finished",
        figures="parameters",
    ),
    MlcLimits: _map_fields(
        "boundaries_mm speed_mm_per_s acceleration_mm_per_s2 min_gap_mm retraction_mm "
        "overtravel_mm max_mu_per_s gantry_deg_per_s"
    ),
    PlannedBeam: _map_fields(
        "number name technique leaves_along boundaries_mm meterset_mu leaves_mm jaws_mm gantry_deg "
        "collimator_deg couch_deg dose_rate_mu_per_min source_mm patient_position sha256 notes"
    ),
    ReferenceApertures: _map_fields("view strips_mm offsets"),
    BeamsEyeView: _map_fields(
        "gantry_deg collimator_deg couch_deg leaves_along patient_position source_mm"
    ),
    Exposure: _map_fields(
        "under_mm2 over_mm2 floor_mm2 target_mm gamma_pass_rate views",
        miss_mm="centroid_error_mm",
        miss_mm_rms="centroid_error_mm_rms",
    ),
    ApertureView: _map_fields("time_ns target_mm edges_mm spans_mm"),
    FluenceMaps: _map_fields("bounds_mm planned_mu delivered_mu"),
}
# A modality's group that is not listed here is read as nested dicts.
GROUP_CLASSES = {"heat": HeatRecord, "mlc": MlcRecord, "exposure": Exposure, "fluence": FluenceMaps}


def write_record(path: Path, record: Record) -> None:
    """Write `record` to `path`. It is built in memory, since HDF5 crashes on a full disk."""
    device = record.device
    forecast_ns, dice, centroid_mm = record.forecasts.T
    tree = {
        "target": {
            "time_ns": record.target_ns,
            "position_mm": record.target_mm,
            "commanded_mm": record.commanded_mm,
        },
        "device": {"time_ns": device.time_ns, "beam_on": device.beam_on, **device.values},
        "device/home_mm": record.home_mm,
        "hold": {"time_ns": record.hold_ns, "reason": record.hold_reasons},
        "learning/compute_ms": record.learning_ms,
        "learning/pattern_change_ns": np.array(record.pattern_changes_ns, np.int64),
        "control": {"time_ns": record.tick_ns, "compute_ms": record.tick_compute_ms},
        "forecast/time_ns": forecast_ns.astype(np.int64),
        "forecast": {"dice_3d": dice, "centroid_mm": centroid_mm},
        "slice": record.geometry,
        "planes": list(record.planes),
        "clock/lateness_ms": record.lateness_ms if record.lateness_ms.size else None,
        "link": record.link_metrics,
        "snapshots": record.snapshots,
        "slice_views": record.slice_views,
        **record.groups,
    }
    with h5py.File(content := BytesIO(), "w") as file:
        file.attrs.update(
            format=RUN_FORMAT, treatment_ns=record.treatment_ns, modality=record.modality
        )
        file.attrs["features"] = np.array(
            sorted(f.name for f in record.features), h5py.string_dtype()
        )
        _write_node(file, "", tree)
        if record.mlc:
            file.move("mlc/boundaries_mm", "device/boundaries_mm")
        file["device"].attrs["dark_after_ns"] = device.beam_off_timeout_ns
        file["hold/reason"].attrs["names"] = [reason.name.lower() for reason in BeamHoldReason]
    write_atomically(path, content.getvalue())


def read_record(path: Path, scenario: Tree, frames: Sequence[FrameRecord]) -> Record:
    """Return the record in the file at `path`, with its resolved `scenario` and its `frames`."""
    with h5py.File(path) as file:
        tree = _read_node(file) | {"attributes": {**file.attrs, **file["device"].attrs}}
    tree = migrate_tree(tree, scenario)
    attributes, target, device, hold, learning, control, forecast, plane = (
        tree.pop(name)
        for name in (
            "attributes",
            "target",
            "device",
            "hold",
            "learning",
            "control",
            "forecast",
            "slice",
        )
    )
    home_mm, (start_ns, end_ns) = device.pop("home_mm"), attributes["treatment_ns"].tolist()
    if "mlc" in tree:
        tree["mlc"]["boundaries_mm"] = device.pop("boundaries_mm")
    for name, group in {"target": target, "device": device, "hold": hold}.items():
        if len(lengths := set(map(len, group.values()))) != 1:
            raise ValueError(f"the datasets of {name} have the lengths {sorted(lengths)}")
    if not device.keys() & {"focus_mm", "leaves_mm"}:
        raise KeyError("leaves_mm" if "mlc" in tree else "focus_mm")
    timeout_ns = float(attributes["dark_after_ns"])
    return Record(
        scenario=scenario,
        modality=attributes["modality"],
        features=frozenset(Feature[name] for name in attributes["features"]),
        treatment_ns=(start_ns, end_ns),
        geometry=_decode_node(SliceGeometry, plane),
        planes=_decode_node(list[SliceGeometry], tree.pop("planes")),
        frames=frames,
        target_ns=target["time_ns"],
        target_mm=target["position_mm"],
        commanded_mm=target.get("commanded_mm"),
        home_mm=home_mm,
        device=DeviceTrace(device.pop("time_ns"), device.pop("beam_on"), device, timeout_ns),
        link_metrics=tree.pop("link", {}),
        hold_ns=hold["time_ns"],
        hold_reasons=hold["reason"],
        learning_ms=learning["compute_ms"],
        pattern_changes_ns=learning["pattern_change_ns"].tolist(),
        tick_ns=control["time_ns"],
        tick_compute_ms=control["compute_ms"],
        lateness_ms=tree.pop("clock", {}).get("lateness_ms", np.empty(0)),
        snapshots=_decode_node(list[Snapshot], tree.pop("snapshots", None)),
        forecasts=np.transpose([forecast[name] for name in ("time_ns", "dice_3d", "centroid_mm")]),
        slice_views=_decode_node(list[SliceView], tree.pop("slice_views", None)),
        groups={name: _decode_node(GROUP_CLASSES.get(name), node) for name, node in tree.items()},
    )


def _write_node(file: h5py.File, name: str, value: Any) -> None:
    """A class in `LAYOUTS`, a mapping and a list become groups, and None is left out."""
    if layout := LAYOUTS.get(type(value)):
        value = {stored: getattr(value, field) for stored, field in layout.items()}
    if isinstance(value, Mapping | list):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            _write_node(file, f"{name}/{key}", child)
    elif (
        isinstance(value, np.ndarray)
        and value.nbytes >= MIN_COMPRESSED_BYTES
        and value.dtype != float
    ):
        chunks = min(len(value), CHUNK_BYTES // value[0].nbytes + 1), *value.shape[1:]
        file.create_dataset(name, data=value, chunks=chunks, shuffle=True, compression=1)
    elif value is not None:
        file[name] = value


def _read_node(node: h5py.Group | h5py.Dataset) -> Any:
    if isinstance(node, h5py.Group):
        return {name: _read_node(child) for name, child in node.items()}
    value = (node.asstr() if h5py.check_string_dtype(node.dtype) else node)[()]
    return value.item() if isinstance(value, np.generic) else value


def _decode_node(annotation: Any, node: Any) -> Any:
    """Return the value of type `annotation` that was written as `node`, which may be absent."""
    if get_origin(annotation) is list:
        return [_decode_node(get_args(annotation)[0], node[str(i)]) for i in range(len(node or ()))]
    if get_origin(annotation) is tuple:
        return tuple(node.tolist())
    types = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if node is None or (cls := next((t for t in types if t in LAYOUTS), None)) is None:
        return node
    values, hints = {}, get_type_hints(cls)
    for stored, field in LAYOUTS[cls].items():
        is_optional = NoneType in get_args(hints[field]) or get_origin(hints[field]) is list
        values[field] = _decode_node(
            hints[field], node.get(stored) if is_optional else node[stored]
        )
    return cls(**values)
