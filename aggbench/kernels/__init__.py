"""Arithmetic on flat tensors: each kernel in plain torch, and fused for the CPU by numba."""
