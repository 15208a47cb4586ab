"""Studies that take many runs: sweeps, comparisons and latency budgets."""
