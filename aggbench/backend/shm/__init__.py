"""Collectives and messages between the ranks of one host, through shared memory.

Tensors pass through two slots of 256 KiB for each rank, which stay in the cache. One compiled loop
in `lockstep` stages the others' shares, reduces its own and collects the rest. A rank that waits
spins, then yields, then sleeps. Now and then it returns to Python, to look at signals, dead peers
and the timeout. Send and receive use a ring for each pair of ranks.
"""
