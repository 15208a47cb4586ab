"""Parse the breathing logs of MR scanners, and QUASAR waveforms, which are not plain tables."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hil_drivers.core.errors import InputError
from hil_drivers.io.common import MissingMetadataError
from hil_drivers.io.tables.decoding import read_text
from hil_drivers.io.tables.parser import TextTable, parse_table
from hil_drivers.io.tables.trace_layouts import TraceLayout

HEADER_LENGTH = 4000  # characters in which a format's signature is searched for
PHILIPS_WIRELESS_HZ, PHILIPS_WIRED_HZ = 496, 500
GE_HZ = 25
PMU_RATES_HZ = (50, 400)
PMU_RATE_TOLERANCE = 0.05
PMU_HEADER = re.compile(r"\s*(\d+ +){4}(\d+ +(?=5002 ))?")
PMU_FIRST_MARK = 5000  # samples have 12 bits; higher values are triggers and delimiters
BELT_CHANNELS = ["resp", "biomatrix1", "biomatrix2", "biomatrix3", "biomatrix4"]
DAY_MS = 86_400_000
PHILIPS_HEADER = re.compile(r"^#\s*(v1raw\s.*)", re.MULTILINE)
TICS_ROW = re.compile(r"\s*(\d+)\s+(?:([A-Z]\w*)\s+)?(-?\d+)(?:\s|$)")

type ParsedLog = tuple[TextTable, TraceLayout]
type LogParser = Callable[[str, str, float | None], ParsedLog]


def is_trace_log(path: Path) -> bool:
    """Return whether the file at `path` is in one of this module's formats."""
    return find_log_parser(path, read_text(path)[0]) is not None


def find_log_parser(path: Path, text: str) -> LogParser | None:
    """Return the parser for the file at `path` with the content `text`, or None if it is no log.

    The parser takes the text, the file's SHA-256 and the configured sample rate, if any.
    """
    head, suffix = text[:HEADER_LENGTH], path.suffix.lower()
    if suffix == ".qrm" or re.match(r"\s*%.*QUASAR", head, re.IGNORECASE):
        return _parse_quasar
    if PHILIPS_HEADER.search(head):
        return _parse_philips
    if re.search(r"ACQ_(TIME|START)_TICS|Time_tics", head):
        return _parse_siemens_tics
    if PMU_HEADER.match(head) and (
        "LogStartMDHTime" in text[-HEADER_LENGTH:]
        or (suffix == ".resp" and re.match(r"\s*(\d+ +){4,5}(5002 |(\d+ +){20})", head))
    ):
        if suffix in (".puls", ".ecg", ".ext", ".ext2"):
            raise InputError("the file is a Siemens cardiac or trigger log; give the .resp file")
        return _parse_siemens_pmu
    return _parse_ge if path.name.startswith("RESPData") and not suffix.endswith("sv") else None


def _parse_quasar(text: str, sha256: str, rate_hz: float | None) -> ParsedLog:
    """Parse `%` comments, two header numbers of which the first is an integer, and the samples."""
    lines = ["" if line.lstrip().startswith("%") else line for line in text.splitlines()]
    header_indices = [index for index, line in enumerate(lines) if line.strip()][:2]
    if header_indices and lines[header_indices[0]].strip().isdecimal():
        for index in header_indices:
            lines[index] = ""
    lines[0] = lines[0] or "position"  # a header resolves decimal commas
    table = parse_table("\n".join(lines), sha256)
    return table, TraceLayout(table.names, format_name="QUASAR")


def _parse_ge(text: str, sha256: str, rate_hz: float | None) -> ParsedLog:
    table = parse_table(text, sha256)
    if len(table.names) != 1:
        raise InputError("a GE RESPData log has one column; rename the file if it is another table")
    return _build_belt_log(
        "GE RESPData", table.columns, table.line_numbers, sha256, rate_hz or GE_HZ
    )


def _parse_philips(text: str, sha256: str, rate_hz: float | None) -> ParsedLog:
    names = PHILIPS_HEADER.findall(text[:HEADER_LENGTH])[0].split()
    if "resp" not in names:
        raise InputError("the Philips log has no column resp; record it with the breathing belt")
    index, cells, line_numbers = names.index("resp"), [], []
    lines = text.rstrip().splitlines()
    for line_number, line in enumerate(lines, 1):
        if (row := line.split()) and not row[0].startswith("#"):
            if len(row) == len(names):
                cells.append(row[index])
                line_numbers.append(line_number)
            elif line_number < len(lines):  # logging may stop within the last line
                raise InputError(
                    f"line {line_number} has {len(row)} cell(s) where {len(names)} are expected; "
                    "export the log again"
                )
    rate_hz = PHILIPS_WIRED_HZ if rate_hz == PHILIPS_WIRED_HZ else PHILIPS_WIRELESS_HZ
    return _build_belt_log("Philips SCANPHYSLOG", [cells], line_numbers, sha256, rate_hz)


def _parse_siemens_tics(text: str, sha256: str, rate_hz: float | None) -> ParsedLog:
    """Parse rows of a time in tics, a channel (absent in early logs), a value and any triggers."""
    default_channel = "RESP" if re.search(r"Time_tics\s+RESP", text[:HEADER_LENGTH]) else ""
    rows_by_channel: dict[str, list[tuple[int, str, str]]] = {}
    for line_number, match in enumerate(map(TICS_ROW.match, text.splitlines()), 1):
        if match and "RESP" in (channel := match[2] or default_channel):
            rows_by_channel.setdefault(channel, []).append((line_number, match[1], match[3]))
    if "RESP" not in rows_by_channel and len(rows_by_channel) != 1:
        raise InputError(
            f"the Siemens log has {len(rows_by_channel)} breathing channels where 1 is expected; "
            "give the file that ends in _RESP.log, with the rows of one channel"
        )
    rows = rows_by_channel.get("RESP") or rows_by_channel.popitem()[1]
    line_numbers, tics, cells = map(list, zip(*rows, strict=True))
    table = TextTable([], ["time_2.5ms", "resp"], [tics, cells], line_numbers, sha256)
    return table, TraceLayout(table.names, format_name="Siemens physio log", belt_column="resp")


def _parse_siemens_pmu(text: str, sha256: str, rate_hz: float | None) -> ParsedLog:
    """Parse header values, samples mixed with marks and text blocks, 5003 and a footer."""
    # Samples before the hardware revision block train the scanner's trigger, and precede the log.
    start = re.search(r"(?=5002 uiHwRevisionPeru)", text) or PMU_HEADER.match(text)
    body = text[start.end() if start else 0 :]
    body = re.sub(r"(?s)\b5002\s.*?(\s6002\b|\Z)", " ", body)
    tokens = re.split(r"\b5003\b", body, maxsplit=1)[0].split()
    if not all(token.isdecimal() and len(token) < 10 for token in tokens):
        raise InputError("the Siemens PMU log has text among its samples; export it again")
    cells = [token for token in tokens if int(token) < PMU_FIRST_MARK]
    channel_count, rate_hz = _infer_pmu_sampling(text, len(cells), rate_hz)
    row_count = len(cells) // channel_count
    columns = [cells[index::channel_count][:row_count] for index in range(channel_count)]
    return _build_belt_log("Siemens PMU", columns, [1] * row_count, sha256, rate_hz)


def _infer_pmu_sampling(text: str, value_count: int, rate_hz: float | None) -> tuple[int, float]:
    """Return the number of interleaved channels in a PMU log of `value_count` values, and its rate.

    The footer's log times decide. Otherwise a text block or the configured `rate_hz` does.
    """
    times_ms = re.findall(r"Log(?:Start|Stop)MDHTime:\s*(\d{1,9})", text[-HEADER_LENGTH:])
    duration_ms = (int(times_ms[1]) - int(times_ms[0])) % DAY_MS if len(times_ms) == 2 else 0
    for channel_count in 1, len(BELT_CHANNELS):
        for nominal_hz in PMU_RATES_HZ:
            expected_count = channel_count * nominal_hz * duration_ms / 1000
            if abs(value_count - expected_count) < PMU_RATE_TOLERANCE * expected_count:
                return channel_count, nominal_hz
    channel_count = len(BELT_CHANNELS) if re.search(r"LOGVERSION_RESP\s+3", text) else 1
    declared = re.search(r"RESP_SAMPLES_PER_SECOND = ([1-9]\d{0,3})\b", text)
    if rate_hz := rate_hz or (declared and float(declared[1])):
        return channel_count, rate_hz
    reason = (
        f"give {1000 * value_count / channel_count / duration_ms:.4g} Hz, not 50 or 400"
        if duration_ms
        else "are missing"
    )
    raise MissingMetadataError(f"the PMU footer's log times {reason}; set `rate_hz`", rate_hz=1)


def _build_belt_log(
    format_name: str, columns: list[list[str]], line_numbers: list[int], sha256: str, rate_hz: float
) -> ParsedLog:
    """Return the evenly sampled log whose first of `columns` is the breathing belt."""
    table = TextTable([], BELT_CHANNELS[: len(columns)], columns, line_numbers, sha256)
    times_s = np.arange(len(line_numbers)) / rate_hz
    return table, TraceLayout(table.names, times_s, format_name=format_name, belt_column="resp")
