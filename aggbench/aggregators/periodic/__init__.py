"""Strategies that take local steps, and exchange weights every so many of them."""
