"""Checks a bundle against this machine, and a config against a bag or a live graph."""
