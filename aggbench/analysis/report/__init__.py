"""A page of charts from result files."""
