"""The record of a run, and the files that store it."""
