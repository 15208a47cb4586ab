"""Emulators of the device side of each serial protocol, and servers that put them on a port."""
