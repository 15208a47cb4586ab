"""Simulators of the patient, the MR scanner, tissue heating and the therapy devices."""
