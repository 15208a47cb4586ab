"""Keep directory names, which often name a patient, out of reports, summaries and tables."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

DIRECTORY_LABEL = "directory"
SEPARATOR = re.compile(r"[/\\]")
PATH_IN_TEXT = re.compile(
    r"""
    (?<!\w['"])(?<=['"]) [^'"\n]* [/\\] [^'"\n]* (?=['"])  # in quotes
    | (?<![\w/\\]) (?:[A-Za-z]:|~|\.\.?)? [/\\]+  # from a root, with spaces in its directories
        (?:[^/\\\n'":;]* [^/\\\s'":;] [/\\]+)* [^\s/\\'":;,)]* [^\s/\\'":;,.)]
    | (?<![\w.^-]) (?:[\w.^-]+ [/\\]+)+ [\w.-]+ \.[A-Za-z]\w*  # relative, with a file suffix
    """,
    re.VERBOSE,
)


def strip_directories(path: str | Path) -> str:
    """Return `path`, or a plug-in's `path:Class`, without its directories."""
    return PureWindowsPath(path).name  # splits at both kinds of separator


def label_path(path: str | Path) -> str:
    """Return the file name of `path`, or `DIRECTORY_LABEL` if it is a directory."""
    is_directory = os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112  never raises
    return DIRECTORY_LABEL if is_directory else strip_directories(path)


def number_duplicates(labels: Sequence[str]) -> list[str]:
    """Return `labels` with " #1", " #2", ... appended to those that occur more than once."""
    totals, counts = Counter(labels), Counter[str]()
    numbered = []
    for label in labels:
        counts[label] += 1
        numbered.append(f"{label} #{counts[label]}" if totals[label] > 1 else label)
    return numbered


class PathRedactor:
    """Reduces the paths in free text to file names.

    `known_paths` and the directories around them are matched exactly, whatever characters they
    hold. Other paths are recognised by their form.
    """

    def __init__(self, known_paths: Iterable[str | Path]) -> None:
        self._replacements: dict[str, str] = {}
        for path in (Path(path) for path in known_paths if Path(path).is_absolute()):
            subdirectories = list(path.rglob("*/")) if path.is_dir() else []
            for directory in [*path.parents[:-1], *subdirectories]:
                self._replacements[str(directory)] = f"/{DIRECTORY_LABEL}"
            self._replacements |= {f"{sub.relative_to(path)}{os.sep}": "" for sub in subdirectories}
            self._replacements[str(path)] = f"/{DIRECTORY_LABEL}" if path.is_dir() else path.name
        longest_first = sorted(self._replacements, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._known = re.compile(rf"(?<![\w/\\])({alternatives})((?<=[/\\])|(?![\w^-]))")

    def redact_text(self, text: str) -> str:
        """Return `text` with each file's path replaced by its name, and no directory's name."""
        if not SEPARATOR.search(text):
            return text
        text = self._known.sub(lambda match: self._replacements[match[1]], text)
        return PATH_IN_TEXT.sub(
            lambda match: label_path(match[0]) if Path(match[0]).suffix else DIRECTORY_LABEL, text
        )
