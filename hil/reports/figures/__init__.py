"""The figures of the reports, as Matplotlib objects."""
