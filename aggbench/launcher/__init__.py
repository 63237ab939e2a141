"""Starting ranks, on this host or under `torchrun`, and joining them in a process group."""
