"""Drivers for scanners, HIFU transducers, multileaf collimators and motion stages."""
