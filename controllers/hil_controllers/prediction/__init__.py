"""Predictors, which forecast the target's position at the time a command takes effect."""
