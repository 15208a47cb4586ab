"""Readers for input files: cines, masks, tracks, traces, element tables and RT Plans."""
