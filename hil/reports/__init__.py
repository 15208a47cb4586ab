"""HTML reports, their figures, and animations."""
