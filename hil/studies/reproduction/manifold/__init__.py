"""The experiments of the manifold paper."""
