"""A driver for a motion stage that is controlled by Grbl 1.1 or grblHAL."""
