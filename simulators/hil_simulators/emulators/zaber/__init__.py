"""An emulator of a Zaber controller with encoders, behind its ASCII protocol."""
