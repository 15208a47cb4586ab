"""The experiments of the direct-PCA paper."""
