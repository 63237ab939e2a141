"""Training a task with each strategy, for `aggbench train`."""
