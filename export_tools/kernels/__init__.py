"""The network's heavy operations, each as a plain PyTorch definition and a Triton kernel.

Calling an operation runs its plain definition: the reference implementation in PyTorch. Inside
`launch.kernels_for(...)` it runs the kernel. Tensors are contiguous, with one row for each token or
pixel. A "factor" is an operand of a matrix product, in 16 bits or FP8; "codes" are the bytes of a
quantized tensor.
"""
