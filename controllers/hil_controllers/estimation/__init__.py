"""Estimators, which locate the target at the acquisition time of a frame."""
