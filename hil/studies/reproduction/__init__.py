"""Reproduce the experiments of a paper, and evaluate its claims."""
