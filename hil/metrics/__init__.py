"""Metrics and checks, computed from the record of a run alone."""
