"""The Triton versions of the operations, with the wire formats of the others.

Importing this registers them. None reads a value back to the host, unless it says so.
"""

from aggbench.kernels.gpu import filling, qsgd, selection, sign, sparse  # noqa: F401
