"""The search of `aggbench advise`."""
