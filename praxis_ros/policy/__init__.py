"""Frames and states in, actions out."""
