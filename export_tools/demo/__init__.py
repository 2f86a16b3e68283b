"""The node and the simulated cell on real DDS, for `praxis demo`. Imports no PyTorch."""
