"""Praxis-1 for inference only, as functions of tensors that hold no weights.

Start at `schedules.py`, which strings the stages into a chunk. Each part keeps its stages beside
the functions that lay a checkpoint's tensors out for them.
"""
