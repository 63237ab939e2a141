"""Starting ranks on this host, or joining those of `torchrun`, `mpirun` or `srun`."""
