"""Simulation of focused ultrasound and the tissue that it heats."""
