"""Byte streams to devices: through a serial port, in memory, or with injected faults."""
