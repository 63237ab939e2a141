"""Comparing results: with a baseline, with an earlier run, or across one condition."""
