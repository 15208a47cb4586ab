"""The hardware boundary: shared types, geometry, physics, file readers, links and drivers."""
