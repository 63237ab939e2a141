"""The base class, the registry, and one file for each strategy."""
