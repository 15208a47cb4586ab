"""Readers for tables: breathing traces, reference tracks, delays and array elements."""
