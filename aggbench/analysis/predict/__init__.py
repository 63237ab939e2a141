"""Predicting step times on other networks, from a result file."""
