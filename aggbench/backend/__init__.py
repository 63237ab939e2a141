"""The `aggbench` process group, with its transports, its meter and its emulated link.

Importing this registers the backend with torch.distributed.
"""

from aggbench.backend import group

group.register_backend()
