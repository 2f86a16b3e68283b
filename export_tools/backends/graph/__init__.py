"""Stages as lists of kernel launches in memory that is planned at export.

The robot replays each schedule as one CUDA graph. Compiling needs neither a GPU nor nvcc.
"""
