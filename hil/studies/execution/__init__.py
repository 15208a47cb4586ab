"""Run a study's jobs in this process, in worker processes or on a cluster, and resume them."""
