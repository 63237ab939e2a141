"""Measuring strategies, and checking them."""
