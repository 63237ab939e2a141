"""Compressors: they encode and decode, and never communicate."""
