"""The network's heavy operations, each as a plain PyTorch definition and a Triton kernel.

Calling an operation runs its plain definition. Inside `launch.kernels_for(...)` it runs the kernel.
Tensors are contiguous, with one row for each token or pixel.
"""
