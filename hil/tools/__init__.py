"""Commands that work on a recording or a device, outside the closed loop."""
