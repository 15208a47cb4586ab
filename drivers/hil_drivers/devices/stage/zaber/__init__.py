"""The driver of Zaber stages, which follow timed points and read an encoder."""
