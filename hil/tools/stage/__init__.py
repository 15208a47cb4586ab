"""Test a motion stage by itself, on a serial port or on its emulator."""
