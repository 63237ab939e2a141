"""Measuring a user's own training loop into a result file."""
