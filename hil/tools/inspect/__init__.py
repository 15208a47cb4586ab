"""Inspect an input file: its contents, how it was read, and the keys that a run still needs."""
