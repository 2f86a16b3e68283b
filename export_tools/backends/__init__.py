"""Compilers for the stages: a folder for each row of `targets.backends`, behind `protocol`."""
