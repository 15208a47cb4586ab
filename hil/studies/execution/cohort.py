"""The traces or cases on which a study runs, and the check that their files stay paired."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from hil.errors import InputError
from hil.recording.redaction import label_path, number_duplicates
from hil.recording.tables import NUMBER_PATTERN
from hil.studies.execution.case_table import KEY_BY_COLUMN, read_case_table
from hil.studies.execution.variants import CaseAxis, GridAxes, ScenarioVariant, build_grid
from hil_scenarios.config.loader import ScenarioSource

type CaseSource = str | Path | Mapping[str, Mapping[str, object]]

CINE_KEY, TRACE_KEY = KEY_BY_COLUMN["cine"], KEY_BY_COLUMN["trace"]
ANNOTATION_KEYS = KEY_BY_COLUMN["track"], KEY_BY_COLUMN["mask"]  # each belongs to one cine
PAIRING_ADVICE = "To pair each patient's files, list them in a table for `cases`."


@dataclass(frozen=True)
class Cohort:
    """The overrides of each of `cases`, by name. `column` holds the names in results.csv."""

    column: str
    cases: dict[str, dict[str, object]]

    @property
    def unit(self) -> str:
        """What one statistical sample is: "seed", or with several cases "trace" or "case"."""
        return "seed" if len(self.cases) < 2 else "trace" if self.column == TRACE_KEY else "case"

    def count_repeats(self, seed_count: int) -> int:
        """Return how many runs make one sample, if each case runs on `seed_count` seeds."""
        return 1 if self.unit == "seed" else seed_count

    def build_groups(
        self,
        scenarios: Sequence[ScenarioSource],
        vary: GridAxes,
        fixed: Mapping[str, object],
        seed_count: int,
    ) -> list[tuple[ScenarioVariant, ...]]:
        """Return each point of the grid as one variant for each case, or as one if there are none.

        The parameters are those of `build_grid`. Raises `InputError` if a cine would be scored
        against another patient's track.
        """
        for case in self.cases.values():
            for key, value in case.items():
                if key in vary or str(fixed.get(key, value)) != str(value):
                    source = "traces" if self.column == TRACE_KEY else "cases"
                    raise InputError(f"`{source}` sets {key}; do not also set or vary it.")
        axis = CaseAxis(self.column, self.cases) if self.cases else None
        variants = build_grid(scenarios, vary, fixed, seed_count, axis)
        for key, cines_by_file in _find_shared_annotations(variants).items():
            is_listed = any(case.keys() >= {CINE_KEY, key} for case in self.cases.values())
            if not is_listed and (self.cases or len(cines_by_file) > 1):
                raise InputError(
                    f"{key} {label_path(next(iter(cines_by_file)))} would be used with several "
                    f"cines, although it describes only one. {PAIRING_ADVICE}"
                )
        return list(batched(variants, len(self.cases) or 1, strict=True))

    def get_point_labels(self, variant: ScenarioVariant) -> dict[str, str]:
        """Return the labels of `variant` without the name of its case."""
        return {k: v for k, v in variant.labels.items() if not (self.cases and k == self.column)}

    def name_point(self, variant: ScenarioVariant) -> str:
        """Return the labels of `variant`, without the name of its case, as one name."""
        return ", ".join(self.get_point_labels(variant).values())

    def describe_point(self, variant: ScenarioVariant) -> str:
        """Return the name of the point of `variant` for a sentence, with each number's key."""
        return ", ".join(
            f"{key}={label}" if NUMBER_PATTERN.fullmatch(label) else label
            for key, label in self.get_point_labels(variant).items()
        )

    def list_notes(self, groups: Sequence[Sequence[ScenarioVariant]]) -> list[str]:
        """Return a note for each way in which `groups`, from `build_groups`, share files."""
        notes = [
            f"One {key} is used with several cines, which is valid only if they show the same "
            f"motion on the same pixels. {PAIRING_ADVICE}"
            for key in _find_shared_annotations([group[0] for group in groups])
        ]
        file_keys = [key for key in self.get_point_labels(groups[0][0]) if key.endswith(".file")]
        if len(file_keys) > 1:
            notes.append(f"Every combination of {' and '.join(file_keys)} ran. {PAIRING_ADVICE}")
        names_by_motion = defaultdict[str | None, list[str]](list)
        for name, variant in zip(self.cases, groups[0], strict=False):
            names_by_motion[identify_breathing(variant)].append(name)
        return notes + [
            f"The cases {', '.join(names)} share their breathing, so they are not independent, "
            "although the statistics treat them so."
            for motion, names in names_by_motion.items()
            if motion and len(names) > 1
        ]


def load_cohort(traces: Sequence[str | Path], cases: CaseSource | None) -> Cohort:
    """Return the cohort of the breathing `traces` or of `cases`, which is empty without either.

    `cases` is the path of a table, or maps each case's name to its overrides.
    """
    traces = [traces] if isinstance(traces, str | Path) else list(traces)
    if traces and cases is not None:
        raise InputError("Give `traces` or `cases`, not both; a table of cases can list traces.")
    if cases is None:
        names = number_duplicates(list(map(label_path, traces)))
        cases = {name: {TRACE_KEY: trace} for name, trace in zip(names, traces, strict=True)}
    elif isinstance(cases, str | Path):
        cases = read_case_table(Path(cases).expanduser())
    elif not (
        isinstance(cases, Mapping) and {isinstance(c, Mapping) for c in cases.values()} == {True}
    ):
        raise InputError(
            f"`cases` must be a table's path, or a dict of each case's keys; got {cases!r:.60}."
        )
    expanded = {str(name): _expand_case(str(name), case) for name, case in cases.items()}
    name_by_content: dict[str, str] = {}
    for name, case in expanded.items():
        if (first := name_by_content.setdefault(str(sorted(case.items())), name)) != name:
            raise InputError(f"{first} and {name} are the same case given twice; keep one.")
    return Cohort(TRACE_KEY if traces else "case", expanded)


def identify_breathing(variant: ScenarioVariant) -> str | None:
    """Return text that identifies the breathing of `variant`, or None if each seed has its own."""
    breathing = variant.data.get("breathing", {})
    if breathing.get("kind") == "irregular":
        return None
    return _get_file(variant, CINE_KEY) or breathing.get("file") or str(breathing)


def _expand_case(name: str, case: Mapping[str, object]) -> dict[str, object]:
    """Return `case` with dotted keys, and with the kind of breathing that a trace implies."""
    overrides = {KEY_BY_COLUMN.get(key, key): value for key, value in case.items()}
    if "seed" in overrides:
        raise InputError(f"The case {name} sets seed, but all cases share `seeds`; leave it out.")
    for key in (CINE_KEY, TRACE_KEY):
        if key in overrides and overrides[key] is None:
            del overrides[key]
            if not (overrides.get(CINE_KEY) or overrides.get(TRACE_KEY)):
                raise InputError(f"The case {name} has no {key}; give it one, or remove the case.")
    return ({"breathing.kind": "trace"} if TRACE_KEY in overrides else {}) | overrides


def _get_file(variant: ScenarioVariant, key: str) -> str | None:
    return variant.data.get(key.removesuffix(".file"), {}).get("file")


def _find_shared_annotations(variants: Sequence[ScenarioVariant]) -> dict[str, dict[str, set[str]]]:
    """Return the cines of each file, for each of `ANNOTATION_KEYS` with a file on several cines."""
    shared = {}
    for key in ANNOTATION_KEYS:
        cines_by_file = defaultdict(set)
        for variant in variants:
            if (file := _get_file(variant, key)) and (cine := _get_file(variant, CINE_KEY)):
                cines_by_file[file].add(cine)
        if any(len(cines) > 1 for cines in cines_by_file.values()):
            shared[key] = dict(sorted(cines_by_file.items(), key=lambda item: -len(item[1])))
    return shared
