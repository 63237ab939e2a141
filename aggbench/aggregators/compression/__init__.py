"""Strategies that send compressed gradients."""
