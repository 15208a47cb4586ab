"""Image sources and their ground truth: the phantom, recordings and live streams."""
