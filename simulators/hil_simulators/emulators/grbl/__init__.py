"""An emulator of the serial interface and the motion of a Grbl 1.1 controller."""
