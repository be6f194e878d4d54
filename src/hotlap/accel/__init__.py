"""Compilation, precision and threads."""
