"""Praxis-1 for inference only, as functions of tensors that hold no weights.

Start at `schedules.py`, which orders the stages of a chunk. Each module has the stages of one part
of the network, and the functions that convert a checkpoint's tensors for them.
"""
