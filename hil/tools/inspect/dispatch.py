"""`hil.inspect`: detect the kind of a file and call its inspector."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hil.errors import InputError, is_disk_full
from hil.tools.inspect.result import Inspection
from hil_drivers.core.options import suggest_choice
from hil_drivers.io.cine.reader import CineOptions, detect_format_by_suffix
from hil_drivers.io.cine.trackrad import FIRST_LABEL_SUFFIX
from hil_drivers.io.cine.unsupported import reject_unsupported_format
from hil_drivers.io.common import DICOM_SUFFIXES, is_dicom, prefix_errors_with_path
from hil_drivers.io.tables.elements import RADIUS_RANGE_MM, read_elements
from hil_drivers.io.tables.headers import split_words
from hil_drivers.io.tables.parser import read_table
from hil_drivers.io.tables.trace import TraceOptions
from hil_drivers.io.tables.trace_logs import is_trace_log
from hil_drivers.physics.elements import MAX_ELEMENTS

# By file kind: the inspector, which is imported on demand, and the options that it accepts.
INSPECTORS = {
    "cine": ("hil.tools.inspect.images:inspect_cine", [*CineOptions.model_fields]),
    "trace": ("hil.tools.inspect.tables:inspect_trace", [*TraceOptions.model_fields]),
    "track": ("hil.tools.inspect.tables:inspect_track", ["cine", *CineOptions.model_fields]),
    "mask": ("hil.tools.inspect.images:inspect_mask", []),
    "elements": ("hil.tools.inspect.tables:inspect_elements", []),
    "delays": ("hil.tools.inspect.delays:inspect_delays", []),
    "plan": ("hil.tools.inspect.plans:inspect_plan", ["beam"]),
    "scenario": ("hil.tools.inspect.tables:inspect_scenario", []),
    "run": ("hil.tools.inspect.tables:inspect_run", []),
}
KIND_BY_SUFFIX = {".npy": "mask", ".png": "mask", ".yaml": "scenario", ".yml": "scenario"}


def inspect(
    file: str | Path,
    *,
    kind: str | None = None,
    preview: str | Path | None = None,
    **reader_options: Any,
) -> Inspection:
    """Describe the contents of `file`, how it was read, and the keys that a run still needs.

    `file` may be a directory. `kind` overrides the detected kind, `preview` is a PNG file to write,
    and `reader_options` go to the file's reader. Raise `InputError` if `file` is unreadable.
    """
    path = Path(file)
    configured = {name: value for name, value in reader_options.items() if value is not None}
    if preview and (
        Path(preview).suffix.lower() != ".png" or Path(preview).resolve() == path.resolve()
    ):
        raise InputError(
            f"`preview` must be a .png file other than the inspected one, got {preview}."
        )
    kind = kind or _detect_kind(path, not configured.keys().isdisjoint(TraceOptions.model_fields))
    if kind not in INSPECTORS:
        raise InputError(f"`kind` {kind} is unknown; {suggest_choice(kind, INSPECTORS)}")
    inspector, accepted_options = INSPECTORS[kind]
    for name in sorted(configured.keys() - accepted_options):
        raise InputError(f"{path}: `{name}` does not apply to a file of kind {kind}; omit it")
    inspection = resolve_name(inspector)(path, **configured)
    return _write_preview(inspection, Path(preview)) if preview else inspection


def _detect_kind(path: Path, has_trace_options: bool) -> str:
    with prefix_errors_with_path(path):
        if path.name == "summary.json" or (path / "summary.json").is_file():
            return "run"
        if path.name.endswith(FIRST_LABEL_SUFFIX):
            return "mask"
        if "mask" in split_words(path.name) and detect_format_by_suffix(path) and _is_mask(path):
            return "mask"
        if path.is_dir() or detect_format_by_suffix(path):
            return "cine"
        if not path.stat().st_size:
            raise InputError("the file is empty")
        if path.suffix.lower() in KIND_BY_SUFFIX:
            return KIND_BY_SUFFIX[path.suffix.lower()]
        if is_dicom(path) or path.suffix.lower() in DICOM_SUFFIXES:
            return _detect_dicom_kind(path)
        reject_unsupported_format(path)
        return "trace" if has_trace_options or is_trace_log(path) else _detect_table_kind(path)


def _is_mask(path: Path) -> bool:
    with suppress(InputError):
        return bool(resolve_name(INSPECTORS["mask"][0])(path))
    return False


def _detect_dicom_kind(path: Path) -> str:
    from pydicom import dcmread

    from hil_drivers.io.dicom.plan import translate_plan_errors

    with suppress(InputError), translate_plan_errors(""):
        dataset = dcmread(path, force=True, stop_before_pixels=True, specific_tags=["Modality"])
        if str(dataset.get("Modality")).startswith("RT"):
            return "plan"
    return "cine"


def _detect_table_kind(path: Path) -> str:
    """Return the kind of the table at `path`. It is "elements" if its rows form a valid array."""
    head = read_table(path, max_rows=MAX_ELEMENTS + 1)
    header_words = {word for name in head.names for word in split_words(name)}
    if {"row", "col"} <= header_words:
        return "track"
    if "delay" in header_words:
        return "delays"
    if header_words & {"radius", "element"}:
        return "elements"
    if len(head.line_numbers) <= MAX_ELEMENTS:
        with suppress(InputError):
            read_elements(path, RADIUS_RANGE_MM[0])
            return "elements"
    return "trace"


def _write_preview(inspection: Inspection, path: Path) -> Inspection:
    if inspection.draw_preview is None:
        return replace(inspection, facts=inspection.facts | {"Preview": "there is nothing to draw"})
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    inspection.draw_preview(figure)
    try:
        figure.savefig(path, dpi=100)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    return replace(inspection, facts=inspection.facts | {"Preview": str(path)})
