"""Connections to therapy devices, motion stages and output streams."""
