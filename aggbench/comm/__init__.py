"""Process groups. Importing this registers the `aggbench` backend with torch.distributed."""

from aggbench.comm import group as _group

_group.register_backend()

__all__: list[str] = []
