"""A simulated DROID cell on real DDS, for the demo and the node's benchmark. No PyTorch here."""
