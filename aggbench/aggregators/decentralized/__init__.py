"""Strategies in which a rank waits only for its neighbours."""
