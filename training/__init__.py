"""Trains the demo's checkpoint in the simulated cell: `python -m training`."""
