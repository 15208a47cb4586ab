"""The scenarios that ship with hil."""

from pathlib import Path


def list_paths() -> dict[str, Path]:
    """Return the path of each bundled scenario, by name in alphabetical order."""
    return dict(sorted((path.stem, path) for path in Path(__file__).parent.glob("*.yaml")))
