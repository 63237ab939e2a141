"""The Triton versions of the operations, with the wire formats of the others.

Each module imports Triton, so the operations put that off until they are given a GPU tensor.
No function here reads a value back to the host, unless it says so.
"""
