"""Scenario files: their schema, loading, and the components that they can name."""
