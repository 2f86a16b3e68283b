"""Ways to run a stage: compiled for ExecuTorch on the CPU or on CUDA, or eagerly in PyTorch."""
