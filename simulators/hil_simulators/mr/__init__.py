"""Simulated MR acquisition of the digital abdomen."""
