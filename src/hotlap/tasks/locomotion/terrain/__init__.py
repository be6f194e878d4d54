"""Rough ground for the walking task: tiles, the height scan, the curriculum and their recipes."""
