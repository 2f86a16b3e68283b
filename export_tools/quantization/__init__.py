"""Converts weights to FP8 and NVFP4."""
