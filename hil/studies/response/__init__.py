"""The step and frequency response of a scenario's whole loop."""
