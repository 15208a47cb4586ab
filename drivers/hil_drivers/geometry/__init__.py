"""Image slices, target volumes, beams and apertures, in mm."""
