"""Search scenario keys for the best value of a metric, and test the result on held-out runs."""
