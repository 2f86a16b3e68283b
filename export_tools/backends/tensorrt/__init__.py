"""Lowers the stages to TensorRT engines, with the routed experts left to our CUDA programs.

`record` notes what a stage's plain definition does, `pieces` cuts that at the experts and rewrites
the schedules, `onnx_graph` writes each piece as ONNX, and `engines` builds it.
"""
