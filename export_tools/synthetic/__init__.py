"""Checkpoints with random weights, for tests, the demo and timing."""
