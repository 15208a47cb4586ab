"""Drivers for motion stages that move a phantom."""
