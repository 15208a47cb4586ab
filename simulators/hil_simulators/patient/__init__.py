"""The simulated patient: abdominal anatomy, its deformation and its breathing motion."""
