"""The system under test. It receives frames and device readback, never the ground truth."""
