"""Heads, which turn features into actions: distributions, bounded actions, and action values."""
